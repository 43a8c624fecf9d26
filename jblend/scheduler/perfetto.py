"""Turn a trace's records into the Trace Event format, which ui.perfetto.dev opens."""

from collections.abc import Iterable, Iterator
from typing import Any

Record = dict[str, Any]

# The format has processes and threads. One process shows the iterations, and another has a thread for each request.
ENGINE_PID = 1
REQUESTS_PID = 2
ITERATIONS_TID = 1
FIRST_REQUEST_TID = 10  # Perfetto wants thread ids that no process or other thread has


def trace_events(records: Iterable[Record]) -> list[Record]:
    """Return the events of all iterations, with those that name their tracks."""
    events = [
        _track_name("process", ENGINE_PID, 0, "engine"),
        _track_name("process", REQUESTS_PID, 0, "requests"),
        _track_name("thread", ENGINE_PID, ITERATIONS_TID, "iterations"),
    ]
    for record in records:
        events += _iteration_events(record)
    tids = sorted({event["tid"] for event in events if event["pid"] == REQUESTS_PID and event["ph"] == "X"})
    return events + [_track_name("thread", REQUESTS_PID, tid, f"request {tid - FIRST_REQUEST_TID}") for tid in tids]


def _iteration_events(record: Record) -> Iterator[Record]:
    """Yield the iteration with its work under it, the pool as counters, and each request's share on its own track."""
    plan = record["plan"]
    start = record["start"]
    end = record["end"]

    def span(name: str, request: int | None, since: float, until: float, details: Record) -> Record:
        first = _microseconds(since)
        duration = max(_microseconds(min(until, end)) - first, 0)
        pid, tid = (ENGINE_PID, ITERATIONS_TID) if request is None else (REQUESTS_PID, FIRST_REQUEST_TID + request)
        return {"name": name, "ph": "X", "pid": pid, "tid": tid, "ts": first, "dur": duration, "args": details}

    summary = {name: plan[name] for name in ("cost", "paused", "queued")} if plan else {}
    yield span(record["status"], None, start, end, {"iteration": record["iteration"], **summary})
    yield {"name": "pages", "ph": "C", "pid": ENGINE_PID, "ts": _microseconds(end), "args": record["pool"]}
    if not plan:
        return
    for deferral in plan["deferred"]:
        yield span(deferral["reason"], deferral["request"], start, end, {})
    for request in plan["paused"]:
        yield span("paused", request, start, end, {})
    for kind, seconds in record["seconds"].items():
        tokens_by_request = {work["request"]: 0 for work in plan["work"]}
        for work in plan["work"]:
            if work["phase"] == kind:
                tokens_by_request[work["request"]] += work["tokens"]
        yield span(kind, None, start, start + seconds, {"tokens": sum(tokens_by_request.values())})
        for request, tokens in tokens_by_request.items():
            if tokens:
                yield span(kind, request, start, start + seconds, {"tokens": tokens})
        start += seconds


def _microseconds(seconds: float) -> int:
    """Round to a whole number, so that slices nest exactly."""
    return round(seconds * 1e6)


def _track_name(kind: str, pid: int, tid: int, name: str) -> Record:
    return {"name": f"{kind}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
