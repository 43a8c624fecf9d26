"""The trace and its two exports."""

import json

import pytest

from jblend import JblendError
from jblend.simulation.traffic import read_trace
from tests import tiny
from tests.scheduler.world import answer, simulated


@pytest.fixture
def traced():
    engine = simulated(trace=1000, pages=14, policy="mixed")
    for number in range(3):
        engine.submit(tiny.prompt(number % 2, (9, 20), 10, 4), answer(25 + number), arrival=1 + number / 1000)
    engine.run()
    return engine


def test_the_trace_has_each_iteration_with_its_plan_pool_and_page_tables(traced, tmp_path):
    traced.trace.write_jsonl(tmp_path / "trace.jsonl")
    idle, *records = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    assert [idle, *records] == list(traced.trace) and (idle["status"], idle["end"], idle["plan"]) == ("idle", 1, None)
    for record, plan in zip(records, traced.plans, strict=True):
        assert (record["version"], record["policy"], record["plan"]["paused"]) == (1, "mixed", list(plan.preempted))
        assert record["end"] - record["start"] == pytest.approx(sum(record["seconds"].values()))
        gone = {*plan.preempted, *(each["request"] for each in record["ended"])}
        kept = {page for id, pages in record["page_tables"].items() if int(id) not in gone for page in pages}
        assert len(kept) == record["pool"]["in_use"] and plan.sequence_ids <= set(map(int, record["page_tables"]))
        assert {each["request"] for each in record["plan"]["work"]} == plan.sequence_ids
    assert any(record["plan"]["paused"] for record in records)


def test_an_exported_trace_reads_back_as_the_requests_that_made_it(traced, tmp_path):
    traced.trace.write_jsonl(tmp_path / "trace.jsonl")
    a, b, c = read_trace(tmp_path / "trace.jsonl")
    assert [(each.arrival, each.question, each.answer) for each in (a, b, c)] == [
        (1 + n / 1000, 4, 25 + n) for n in range(3)
    ]
    assert (a.prefix, a.documents) == (c.prefix, c.documents) != (b.prefix, b.documents)
    assert [part.tokens for part in (b.prefix, *b.documents)] == [10, 9, 20]


def test_perfetto_gets_slices_that_nest_and_a_track_for_each_request(traced, tmp_path):
    traced.trace.write_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"}
    assert list(tracks.values()) == ["iterations", "request 0", "request 1", "request 2"]
    for track in tracks:
        ends = []
        for each in (each for each in events if each["ph"] == "X" and (each["pid"], each["tid"]) == track):
            ends = [end for end in ends if end > each["ts"]]
            assert all(each["ts"] + each["dur"] <= end for end in ends)
            ends.append(each["ts"] + each["dur"])
    assert {"encode", "place", "probe", "step", "paused", "kv_capacity", "pages"} <= {each["name"] for each in events}


def test_the_trace_is_bounded_and_off_by_default(tmp_path):
    engine, off = simulated(trace=3), simulated()
    for each in (engine, off):
        each.generate(tiny.prompt(0), answer(9))
    assert [record["iteration"] - engine.stats.iterations for record in engine.trace] == [-2, -1, 0]
    with pytest.raises(JblendError, match="trace=1000"):
        off.trace.write_jsonl(tmp_path / "trace.jsonl")
    with pytest.raises(JblendError, match="cannot write"):
        engine.trace.write_perfetto(tmp_path / "no" / "trace.json")
