"""The share of prompt tokens that were reused, in the log and in /metrics."""

import logging

import pytest

from jblend.messages.completion import Usage
from jblend.server.reuse import ReuseMonitor
from tests.server.conftest import BAKERY, CHAT, until, user

pytestmark = pytest.mark.xdist_group("server")


def usage(prefix_hit=0, reused=0, computed=0, encoded=0):
    return Usage(prefix_hit + reused + computed, prefix_hit, reused, 0, computed, encoded, completion_tokens=1)


def test_the_metrics_add_up_the_usage_that_clients_were_sent(server, home):
    before = server.metrics()
    body = {"messages": user("When?"), "documents": [BAKERY], "max_tokens": 1, "cache_salt": "counted"}
    usages = [server.call(CHAT, body)[1]["usage"] for _ in range(3)]
    after = server.metrics()
    tokens, cached = (after[name] - before[name] for name in ("prompt_tokens_total", "prompt_tokens_cached_total"))
    assert tokens == sum(each["prompt_tokens"] for each in usages)
    assert cached == sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages) > 0
    assert after["prompt_reuse_share"] == after["prompt_tokens_cached_total"] / after["prompt_tokens_total"]
    until(lambda: "since the start" in (home / "log").read_text())


def test_the_log_has_a_line_for_every_ten_seconds_with_prompts(caplog):
    caplog.set_level(logging.INFO, "jblend")
    monitor = ReuseMonitor(False, clock=lambda: now)
    for now, used in [(0, usage(computed=100)), (1, usage(10, 80, 10, encoded=20)), (9, None), (10, None), (99, None)]:  # noqa: B007
        if used:
            monitor.record(used, wants_reuse=True)
        monitor.log_if_due()
    assert caplog.messages[1:] == [
        "reused 70% of 100 prompt tokens (60 of documents, 10 of prefixes); 35% since the start"
    ]


@pytest.mark.parametrize(
    ("detects", "miss", "advice"),
    [
        (False, usage(prefix_hit=32, computed=900), "--detect-documents"),
        (True, usage(computed=900), "They hold no indexed text"),
        (False, usage(reused=900, encoded=900), "a label that changes"),
    ],
)
def test_long_prompts_that_keep_missing_get_one_warning_in_ten_minutes(caplog, detects, miss, advice):
    def warnings_after(*usages, wants_reuse=True):
        for each in usages:
            monitor.record(each, wants_reuse)
        return len(caplog.messages)

    now = 0
    monitor = ReuseMonitor(detects, clock=lambda: now)
    assert warnings_after(*[miss] * 20, wants_reuse=False) == 0
    assert warnings_after(*[usage(computed=50), usage(prefix_hit=2000, computed=50)] * 20) == 0
    assert warnings_after(*[miss] * 7, usage(reused=40, computed=900), *[miss] * 7) == 0
    assert warnings_after(miss) == warnings_after(*[miss] * 50) == 1
    now = 600
    assert warnings_after(miss) == 2 and advice in caplog.messages[0]
