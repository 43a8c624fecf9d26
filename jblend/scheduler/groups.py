"""The part of a commit that handles several samples or beams of one prompt.

The request's own sequence, the parent, computes the prompt but for its last token. It then forks: it hands its pages
to its children, which run as any other sequences do. They are preempted together, and the parent then starts again.
"""

from jblend.messages.plan import PageTable, Plan
from jblend.scheduler.beams import BeamSearch
from jblend.scheduler.phase import Phase
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State


def advance_groups(state: State, plan: Plan) -> list[Sequence]:
    """Fork, reorder or end each group that took part in the plan. Return the forked parents that have ended."""
    if not state.parent_ids:
        return []
    active_ids = plan.sequence_ids.union(admission.sequence_id for admission in plan.admitted)
    finished = []
    for id in sorted({state.open[id].group_id for id in active_ids} & state.parent_ids):
        parent = state.open[id]
        if parent.phase is Phase.PREFILLING and not len(parent.kv.pending):
            _fork(state, parent)
        elif parent.phase is Phase.FORKED:
            _follow_children(state, parent)
            if parent.finish_reason:
                finished.append(parent)
        ttfts = [child.timings.ttft for child in parent.children if child.timings.ttft is not None]
        parent.timings.note_first_token(min(ttfts, default=None))
    return finished


def _fork(state: State, parent: Sequence) -> None:
    state.free_pages_behind_windows(parent)
    for child in parent.unfinished_children():
        state.move(child, state.running)
        _share_pages(state, child, parent.kv.pages, parent.tokens.last_position)
    parent.fork()
    state.vacate(parent)


def _follow_children(state: State, parent: Sequence) -> None:
    """End a forked parent if a child has failed or all have finished. Advance its beam search if all are ready."""
    children = parent.children
    failed = next((child for child in children if child.error), None)
    if failed:
        parent.fail(failed.error or "", failed.cause)
    elif parent.beam_search and all(child.phase is Phase.WAITING_FOR_BEAMS for child in children):
        _advance_beams(state, parent, parent.beam_search)
    elif not parent.unfinished_children():
        parent.finish(children[0].finish_reason or "")


def _advance_beams(state: State, parent: Sequence, search: BeamSearch) -> None:
    """Take a step of the search. Each child goes on from the tokens and the pages of the beam that it extends."""
    children = parent.children
    if not search.advance([child.beam_row for child in children if child.beam_row]):
        parent.finish(search.answers("")[0].finish_reason)
        return
    old_ids = [child.tokens.ids for child in children]
    old_pages = [child.kv.pages for child in children]
    for child, beam in zip(children, search.live, strict=True):
        child.follow_beam(old_ids[beam.source], beam.tokens[-1])
        _share_pages(state, child, old_pages[beam.source], child.tokens.last_position)
    for pages in old_pages:
        state.pool.release(state.pool_pages(pages))
    for child in children:
        state.free_pages_behind_windows(child)


def _share_pages(state: State, child: Sequence, pages: PageTable, num_tokens: int) -> None:
    """Give a child the pages of so many first tokens. It has no slot past them, so the planner copies on write."""
    child.kv.set_pages(pages[: state.limits.pages_for(num_tokens)], num_slots=num_tokens)
    state.pool.share(state.pool_pages(child.kv.pages))
