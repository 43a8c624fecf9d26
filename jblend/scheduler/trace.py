"""A record of the last iterations. Its keys are a stored format."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator

from jblend.errors import JblendError
from jblend.host.files import writing
from jblend.host.hashing import ids_to_bytes, tagged_hash
from jblend.messages.plan import PageTable, Plan, PlanResult
from jblend.scheduler.perfetto import Record, trace_events
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State
from jblend.text.prompt import TokenIds

VERSION = 1


class Trace:
    """What `engine.trace` returns: the last iterations. It holds sizes and page numbers, and no text, token or KV.

    Iterating gives each as a dict, oldest first, with these keys:

    - `version` (1), `iteration`, `policy`, and `status`: "progressed", "stalled" or "idle".
    - `start` and `end`, on the engine's clock, and the `seconds` of each kind of work.
    - `plan`, or None when idle: `work` (phase, request, tokens), `cost`, `admitted` (with the pages `matched`),
      `allocated`, `evicted`, `paused` (preempted), `deferred` and `queued`.
    - `pool`: the counts of pages after the commit.
    - `page_tables`: those that the plan ran with. Requests are numbered in order of submission, and their samples or
      beams take the next numbers.
    - `ended`: the shapes of the requests that ended, which `jblend simulate` can replay.

    Example:
        engine = Engine.from_pretrained(model, trace=1000)
        engine.generate(prompts)
        engine.trace.write_perfetto("trace.json")
    """

    def __init__(self, capacity: int) -> None:
        self._records: deque[Record] = deque(maxlen=capacity)

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Record]:
        for record in list(self._records):
            yield record | {"page_tables": {str(id): pages.tolist() for id, pages in record["page_tables"].items()}}

    def tables(self, state: State, plan: Plan) -> dict[int, PageTable]:
        """Return the page tables that a plan runs with. The loop asks before the commit releases any."""
        if not self._records.maxlen:
            return {}
        admitted = {admission.sequence_id: admission.pages for admission in plan.admitted}
        return {sequence.id: sequence.kv.pages for sequence in state.running} | dict(plan.grown) | admitted

    def record(
        self,
        state: State,
        start: float,
        end: float,
        plan: Plan | None,
        result: PlanResult,
        ended: Iterable[Sequence],
        tables: dict[int, PageTable],
    ) -> None:
        """Add an iteration. The loop calls this after each commit, and without a plan after it has waited."""
        if not self._records.maxlen:
            return
        pool = state.pool
        status = "idle"
        if plan is not None:
            status = "stalled" if plan.stalled else "progressed"
        self._records.append(
            {
                "version": VERSION,
                "iteration": state.counts["iterations"],
                "start": start,
                "end": end,
                "policy": state.limits.policy,
                "status": status,
                "seconds": result.seconds,
                "plan": None if plan is None else _describe_plan(plan),
                "ended": [_describe_request(sequence) for sequence in ended if not sequence.request.encode_only],
                "pool": {
                    "free": len(pool.free),
                    "in_use": pool.num_in_use,
                    "cached": len(pool.cached),
                    "shared": pool.num_shared,
                },
                "page_tables": tables,
            }
        )

    def write_jsonl(self, path: str | os.PathLike[str]) -> None:
        """Write each iteration as a line of JSON."""
        self._require_enabled()
        with writing(path) as file:
            file.writelines(json.dumps(record) + "\n" for record in self)

    def write_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write the iterations in the Trace Event format, which ui.perfetto.dev opens."""
        self._require_enabled()
        events = trace_events(self._records)
        with writing(path) as file:
            json.dump({"version": VERSION, "traceEvents": events}, file)

    def _require_enabled(self) -> None:
        if not self._records.maxlen:
            raise JblendError("this engine keeps no trace; make it with trace=1000 to keep the last 1,000 iterations")


def _describe_plan(plan: Plan) -> Record:
    work = [
        _work("digest" if build.is_digest else "encode", build.sequence_id, min(build.cost, len(build.chunk.ids)))
        for build in plan.builds
    ]
    work += [_work("place", placement.sequence_id, len(placement.chunk.ids)) for placement in plan.placements]
    with_drift = [placement for placement in plan.placements if len(placement.drift_positions)]
    work += [_work("drift", placement.sequence_id, len(placement.drift_positions)) for placement in with_drift]
    work += [_work("step", id, 1) for id in plan.decodes.sequence_ids]
    work += [_work("step", compute.sequence_id, len(compute.positions)) for compute in plan.computes]
    work += [_work("probe", probe.sequence_id, len(probe.positions)) for probe in plan.probes]
    return {
        "cost": plan.cost,
        "admitted": [
            {"request": admission.sequence_id, "matched": admission.pages[: admission.num_matched].tolist()}
            for admission in plan.admitted
        ],
        "allocated": list(plan.allocated),
        "evicted": list(plan.evicted),
        "paused": list(plan.preempted),
        "deferred": [{"request": id, "reason": reason} for id, reason in plan.deferred],
        "queued": plan.queued,
        "work": work,
    }


def _work(kind: str, sequence_id: int, tokens: int) -> Record:
    return {"phase": kind, "request": sequence_id, "tokens": tokens}


def _describe_request(sequence: Sequence) -> Record:
    """Return a finished request in the form that `jblend simulate` replays. Equal parts get equal names."""
    prompt = sequence.request.prompt

    def name_and_length(ids: TokenIds) -> list[str | int]:
        return [tagged_hash(salt=prompt.cache_salt.encode(), ids=ids_to_bytes(ids)).hex()[:12], len(ids)]

    longest = max(member.tokens.last_position + 1 for member in (sequence, *sequence.children))
    return {
        "request": sequence.id,
        "arrival": sequence.arrival,
        "prefix": name_and_length(prompt.prefix),
        "documents": [name_and_length(ids) for ids in prompt.chunks],
        "question": len(prompt.question) + sum(map(len, prompt.gaps)),  # both are always computed
        "answer": max(1, longest - len(prompt.ids)),
    }
