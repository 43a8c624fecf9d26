"""Lay out the results of `make figures` as Markdown, and put them between a page's marks."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jblend.diagnostics.speed import FULL_PREFILL, Workload
from scripts.benchmarks.peers import CEILING, Comparison

MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.S)
PROMPT_TOKENS = Workload().prompt_tokens
CASES = {  # the benchmark's name for each, and the page's
    FULL_PREFILL: "full prefill",
    "ratio 0.5": "ratio 0.5",
    "ratio 0.15": "**ratio 0.15**",
    "ratio 0.05": "ratio 0.05",
    "qcfuse 0.15": "QCFuse at 0.15",
    "nothing cached": "ratio 0.15, nothing cached",
}
ENGINES = {  # the start of each case's name, and the page's name for it
    "jblend": "**jblend**",
    "transformers": "transformers",
    "llama.cpp": "llama.cpp",
    CEILING: "the ceiling",
}

Runs = Mapping[str, Comparison]  # by the model's name


def fill(page: str, blocks: Mapping[str, str]) -> str:
    """Return the page with each block in place of what stood between its marks."""
    return MARKED.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", page)


def make_blocks(machine: str, method: str, results: Mapping[str, Any]) -> dict[str, str]:
    """Return every block by its name. `results` has each part's, by the part's name."""
    runs = {name: Comparison(**result) for name, result in results.items() if isinstance(result, dict)}
    blocks = {name: _lines_table(lines) for name, lines in results.items() if name not in runs}
    return blocks | {
        "machine": f"Every figure here is from one run on **{machine}**, {method}.",
        "headline": f"On {machine}, with ten cached documents of 200 tokens:\n\n{_headline(runs)}",
        "first_token": _first_token(runs),
        "phases": _phases(runs),
        "peers": _peers(runs),
    }


def _headline(runs: Runs) -> str:
    def speedup(case: str) -> Callable[[Comparison], str]:
        return lambda run: f"{run.ours[FULL_PREFILL]['first_token'] / run.ours[case]['first_token']:.1f}x"

    def over_best_peer(run: Comparison) -> str:
        fastest = min(_fastest(run, peer, "first_token") or float("inf") for peer in ("transformers", "llama.cpp"))
        return f"{fastest / run.ours['ratio 0.15']['first_token']:.1f}x"

    rows = {
        "ratio 0.15, against jblend's full prefill": speedup("ratio 0.15"),
        "ratio 0.05, against the same": speedup("ratio 0.05"),
        "ratio 0.15, against the fastest other engine that ran": over_best_peer,
    }
    return _by_model("first token, times as fast", runs, rows)


def _first_token(runs: Runs) -> str:
    def cell(case: str) -> Callable[[Comparison], str]:
        def describe(run: Comparison) -> str:
            seconds = run.ours[case]["first_token"]
            return f"{seconds:.2f} s ({run.ours[FULL_PREFILL]['first_token'] / seconds:.1f}x)"

        return describe

    return _by_model("first token", runs, {label: cell(case) for case, label in CASES.items()})


def _phases(runs: Runs) -> str:
    def cell(phase: str) -> Callable[[Comparison], str]:
        return lambda run: f"{run.ours['ratio 0.15'][phase] * 1e3:,.0f} ms"

    return _by_model("at ratio 0.15", runs, {phase: cell(phase) for phase in ("place", "probe", "recompute")})


def _peers(runs: Runs) -> str:
    def cell(engine: str, key: str, tokens: int) -> Callable[[Comparison], str]:
        def describe(run: Comparison) -> str:
            seconds = _fastest(run, engine, key)
            return f"{tokens / seconds:,.1f}" if seconds else "not run"

        return describe

    stages = {"prefill, tokens/s": ("first_token", PROMPT_TOKENS), "decode, tokens/s": ("decode", 1)}
    return "\n\n".join(
        _by_model(title, runs, {label: cell(engine, *stage) for engine, label in ENGINES.items()})
        for title, stage in stages.items()
    )


def _fastest(run: Comparison, engine: str, key: str) -> float | None:
    """Return the least time of any of an engine's cases, or None if it has none."""
    timings = run.others | {"jblend": run.ours[FULL_PREFILL]}
    return min(
        (timing[key] for name, timing in timings.items() if name.startswith(engine) and key in timing), default=None
    )


def _by_model(title: str, runs: Runs, rows: Mapping[str, Callable[[Comparison], str]]) -> str:
    return _table([title, *runs], ([label, *map(cell, runs.values())] for label, cell in rows.items()))


def _lines_table(lines: Iterable[str]) -> str:
    return _table(["what", "result"], (line.split(": ", 1) for line in lines))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)
