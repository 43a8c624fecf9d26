"""Several samples or beams of one prompt, as part of a commit.

The request's own sequence, the trunk, computes the prompt but for its last token. It then hands its pages to its
branches, which run as any other sequences do. They are paused together, and the trunk then starts again.
"""

import numpy as np

from jblend.messages.plan import PageTable, Plan, read_only
from jblend.scheduler.sequence import NOTHING, Sequence
from jblend.scheduler.state import State


def trunks_of(state: State, plan: Plan) -> list[Sequence]:
    """Those that take part in the plan, or whose branches do."""
    active = plan.requests.union(each.request for each in plan.admitted) if state.trunks else ()
    return [state.open[id] for id in sorted({state.open[id].group_id for id in active} & state.trunks)]


def settle(state: State, trunk: Sequence) -> None:
    branches = trunk.branches
    if trunk.queue is state.running:
        if trunk.is_prefilled and not trunk.finish_reason:
            _fork(state, trunk)
    elif failed := next((each for each in branches if each.error), None):
        trunk.fail(failed.error or "", failed.cause)
    elif trunk.search and all(each.offer for each in branches):
        _reorder(state, trunk)
    elif all(each.finish_reason for each in branches):
        trunk.finish_reason = branches[0].finish_reason
    if trunk.ttft is None:
        trunk.ttft = min((each.ttft for each in branches if each.ttft is not None), default=None)
    trunk.sequence_slots = sum(not each.finish_reason for each in branches)


def _fork(state: State, trunk: Sequence) -> None:
    state.slide(trunk)
    for branch in [each for each in trunk.branches if not each.finish_reason]:
        state.move(branch, state.running)
        _share(state, branch, trunk.pages, trunk.frontier)
        branch.selected, branch.placed = trunk.selected, len(trunk.request.chunks)
        branch.pending = read_only(np.arange(trunk.frontier, branch.known))
    state.vacate(trunk)


def _reorder(state: State, trunk: Sequence) -> None:
    """Each branch goes on from the tokens and the pages of its beam's parent."""
    search, branches = trunk.search, trunk.branches
    assert search is not None
    if not search.advance([each.offer for each in branches if each.offer]):
        trunk.finish_reason = search.answers("")[0].finish_reason
        return
    before = [(each.tokens, each.pages) for each in branches]
    for branch, beam in zip(branches, search.live, strict=True):
        tokens, pages = before[beam.parent]
        branch.frontier += 1
        (tokens := tokens.copy())[branch.frontier] = beam.tokens[-1]
        branch.tokens, branch.offer, branch.pending, branch.decoding = read_only(tokens), None, NOTHING, True
        _share(state, branch, pages, branch.frontier)
    for _, pages in before:
        state.pool.release(state.held(pages))
    for branch in branches:
        state.slide(branch)


def _share(state: State, branch: Sequence, pages: PageTable, tokens: int) -> None:
    """It has no room past these tokens, so the planner first gives it a page of its own."""
    branch.pages, branch.room = pages[: state.limits.pages_for(tokens)], tokens
    state.pool.share(state.held(branch.pages))
