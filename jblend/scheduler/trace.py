"""The last iterations, kept for a look afterwards. They hold sizes and page numbers: no text, token or KV."""

import json
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from jblend.errors import JblendError
from jblend.host.files import writing
from jblend.host.hashing import ids_to_bytes, tagged_hash
from jblend.messages.plan import PageTable, Plan, PlanResult
from jblend.scheduler.sequence import Sequence
from jblend.scheduler.state import State

VERSION = 1
FIRST_TRACK = 10  # Perfetto wants thread ids that no process or other thread has
Record = dict[str, Any]


class Trace:
    """Iterating gives each iteration as a dict, oldest first. docs/batching.md describes the fields."""

    def __init__(self, capacity: int) -> None:
        self._records: deque[Record] = deque(maxlen=capacity)

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Record]:
        for record in list(self._records):
            yield record | {"page_tables": {str(id): pages.tolist() for id, pages in record["page_tables"].items()}}

    def tables(self, state: State, plan: Plan) -> dict[int, PageTable]:
        """The page tables that a plan runs with, taken before its commit releases any."""
        if not self._records.maxlen:
            return {}
        admitted = {each.request: each.pages for each in plan.admitted}
        return {each.id: each.pages for each in state.running} | dict(plan.grown) | admitted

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
        """The loop calls this after each commit, and without a plan after waiting for an arrival."""
        if not self._records.maxlen:
            return
        pool = state.pool
        self._records.append(
            {
                "version": VERSION,
                "iteration": state.counts["iterations"],
                "start": start,
                "end": end,
                "policy": state.limits.policy,
                "status": "idle" if plan is None else "stalled" if plan.stalled else "progressed",
                "seconds": result.seconds,
                "plan": None if plan is None else _describe(plan),
                "ended": [_shape(each) for each in ended if not each.request.encode_only],
                "pool": {
                    "free": len(pool.free),
                    "in_use": pool.in_use,
                    "cached": len(pool.cached),
                    "shared": pool.shared,
                },
                "page_tables": tables,
            }
        )

    def write_jsonl(self, path: str | os.PathLike[str]) -> None:
        self._require_on()
        with writing(path) as file:
            file.writelines(json.dumps(record) + "\n" for record in self)

    def write_perfetto(self, path: str | os.PathLike[str]) -> None:
        """In the Trace Event format, which ui.perfetto.dev opens."""
        self._require_on()
        events = [_named("process", 1, 0, "engine"), _named("process", 2, 0, "requests")]
        events += [
            _named("thread", 1, 1, "iterations"),
            *(each for record in self._records for each in _events(record)),
        ]
        requests = sorted({event["tid"] for event in events if event["pid"] == 2 and event["ph"] == "X"})
        events += [_named("thread", 2, track, f"request {track - FIRST_TRACK}") for track in requests]
        with writing(path) as file:
            json.dump({"version": VERSION, "traceEvents": events}, file)

    def _require_on(self) -> None:
        if not self._records.maxlen:
            raise JblendError("this engine keeps no trace; make it with trace=1000 to keep the last 1,000 iterations")


def _describe(plan: Plan) -> Record:
    return {
        "cost": plan.cost,
        "admitted": [
            {"request": each.request, "matched": each.pages[: each.matched].tolist()} for each in plan.admitted
        ],
        "allocated": list(plan.allocated),
        "evicted": list(plan.evicted),
        "paused": list(plan.preempted),
        "deferred": [{"request": id, "reason": reason} for id, reason in plan.deferred],
        "queued": plan.queued,
        "work": [
            *(
                _work("digest" if each.is_digest else "encode", each.request, len(each.chunk.ids))
                for each in plan.builds
            ),
            *(_work("place", each.request, len(each.chunk.ids)) for each in plan.placements),
            *(
                _work("drift", each.request, len(each.drift_positions))
                for each in plan.placements
                if len(each.drift_positions)
            ),
            *(_work("step", request, 1) for request in plan.decodes.requests),
            *(_work("step", each.request, len(each.positions)) for each in plan.computes),
            *(_work("probe", each.request, len(each.positions)) for each in plan.probes),
        ],
    }


def _work(phase: str, request: int, tokens: int) -> Record:
    return {"phase": phase, "request": request, "tokens": tokens}


def _shape(sequence: Sequence) -> Record:
    """A request in the form that `jblend simulate` replays. Equal parts get equal names."""
    prompt = sequence.request.prompt
    name = lambda ids: tagged_hash(salt=prompt.cache_salt.encode(), ids=ids_to_bytes(ids)).hex()[:12]
    prefix, *documents = ([name(ids), len(ids)] for ids in (prompt.prefix, *prompt.chunks))
    return {
        "request": sequence.id,
        "arrival": sequence.arrival,
        "prefix": prefix,
        "documents": documents,
        "question": len(prompt.question),
        "answer": max(1, *(each.frontier + 1 - len(prompt.ids) for each in (sequence, *sequence.branches))),
    }


def _events(record: Record) -> Iterator[Record]:
    """The iteration with its phases under it, the pool as counters, and each request's share on a track of its own."""
    plan, start = record["plan"], record["start"]

    def span(name: str, pid: int, tid: int, start: float, end: float, details: Record) -> Record:
        first, last = round(start * 1e6), round(min(end, record["end"]) * 1e6)  # whole, so that slices nest exactly
        return {
            "name": name,
            "ph": "X",
            "pid": pid,
            "tid": tid,
            "ts": first,
            "dur": max(last - first, 0),
            "args": details,
        }

    summary = {name: plan[name] for name in ("cost", "paused", "queued")} if plan else {}
    yield span(record["status"], 1, 1, start, record["end"], {"iteration": record["iteration"], **summary})
    yield {"name": "pages", "ph": "C", "pid": 1, "ts": round(record["end"] * 1e6), "args": record["pool"]}
    if not plan:
        return
    for each in plan["deferred"]:
        yield span(each["reason"], 2, FIRST_TRACK + each["request"], start, record["end"], {})
    for id in plan["paused"]:
        yield span("paused", 2, FIRST_TRACK + id, start, record["end"], {})
    for phase, seconds in record["seconds"].items():
        tokens: Counter[int] = Counter()
        for work in plan["work"]:
            tokens[work["request"]] += work["tokens"] * (work["phase"] == phase)
        yield span(phase, 1, 1, start, start + seconds, {"tokens": tokens.total()})
        for id, count in (+tokens).items():
            yield span(phase, 2, FIRST_TRACK + id, start, start + seconds, {"tokens": count})
        start += seconds


def _named(kind: str, pid: int, tid: int, name: str) -> Record:
    return {"name": f"{kind}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
