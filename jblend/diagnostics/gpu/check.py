"""Run the parts of the GPU check, each in a process of its own: a fault on a card ends or hangs its whole process."""

import json
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from jblend.host.files import read_json

Row = dict[str, Any]  # one line of results. The check fails if a row's "ok" is false.

# The parts in the order that they run, and the time that each may take. What fails the first four is not timed.
# The limits are about twice what an H100's host takes with nothing compiled.
PART_SECONDS = {
    "conformance-triton": 65,
    "conformance-mosaic": 110,
    "engine-triton": 170,
    "engine-mosaic": 240,
    "products": 60,
    "sweep-triton": 65,
    "sweep-mosaic": 65,
    "kernels": 80,
    "end-to-end": 200,
    "throughput": 240,
}
CORRECTNESS_CHECKS = ("conformance", "engine")  # each back end has both, as the parts "CHECK-BACKEND"
TINY_TIME_FACTOR = 5  # interpreted kernels are slow


class Target(NamedTuple):
    """A goal for the speed on an H100. The best back end counts."""

    name: str  # the "case" or "workload" of the rows
    figure: str  # the key of the number in those rows
    comparison: str  # "at least" or "under"
    goal: float


TARGETS = (
    Target("ratio 0.05", "times_sooner", "at least", 10),
    Target("ratio 0.15", "times_sooner", "at least", 4.5),
    Target("ratio 0.5", "times_sooner", "at least", 1.8),
    Target("all positions", "times_the_baseline", "at least", 0.85),
    Target("15% of positions", "times_the_baseline", "at least", 1.8),
    Target("decode", "of_bandwidth", "at least", 0.75),
    Target("importance", "ms", "under", 0.25),
)


def run(parts: Sequence[str], config_file: Path, tiny: bool, patience: float, output: Path) -> bool:
    """Run the parts, print their rows, and return whether none failed. A missed target is no failure.

    The JSON file `output` is rewritten after every row, and keeps an earlier run's rows for the other parts.
    `patience` multiplies the time limits.
    """
    earlier = read_json(output, optional=True) if output.is_file() and output.stat().st_size else {}
    rows: list[Row] = earlier.get("rows", []) if earlier.get("tiny") == tiny else []
    to_run = with_prerequisites(parts, done={row["part"] for row in rows})
    rows = [row for row in rows if row["part"] not in to_run]
    for part in PART_SECONDS:
        if part not in to_run:
            continue
        print(f"\n{part}", flush=True)
        seconds = PART_SECONDS[part] * patience * (TINY_TIME_FACTOR if tiny else 1)
        for row in run_in_subprocess(_run_part, (part, config_file, tiny, seconds, _passed_checks(rows)), seconds):
            print(f"  {_format_row(row)}", flush=True)
            rows.append({"part": part} | row)
            output.write_text(json.dumps({"version": 1, "tiny": tiny, "rows": rows}, indent=1))
    print("\ntargets, on an H100", *compare_with_targets([] if tiny else rows), sep="\n  ")
    return all(row.get("ok", True) for row in rows if row["part"] in to_run)


def with_prerequisites(parts: Sequence[str], done: set[str]) -> set[str]:
    """Return `parts`, and the correctness checks that must run before those of them that time anything.

    These are the checks that are not yet `done`, and for a sweep, which saves its winners, its back end's again.
    """
    checks = {part for part in PART_SECONDS if part.startswith(CORRECTNESS_CHECKS)}
    to_run = set(parts)
    if to_run - checks - {"products"}:
        to_run |= checks - done
    return to_run | {part.replace("sweep", check) for part in parts for check in CORRECTNESS_CHECKS}


def compare_with_targets(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a line for each target: the best figure in `rows`, and whether it meets the goal."""
    for name, figure, comparison, goal in TARGETS:
        values = [row[figure] for row in rows if name in (row.get("case"), row.get("workload")) and figure in row]
        verdict = "not measured"
        if values:
            lower_is_better = comparison == "under"
            best = min(values) if lower_is_better else max(values)
            is_met = (best < goal) == lower_is_better
            verdict = f"{best:.3g}, {'met' if is_met else 'MISSED'}"
        yield f"{name}, {figure.replace('_', ' ')} {comparison} {goal}: {verdict}"


def run_in_subprocess(make_rows: Callable[..., Iterator[Row]], arguments: tuple, seconds: float) -> Iterator[Row]:
    """Yield the rows of `make_rows(*arguments)` from a new process, then a failing one if it raised, died or hung."""
    context = multiprocessing.get_context("spawn")
    deadline = perf_counter() + seconds
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_rows, args=(sender, make_rows, arguments))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - perf_counter(), 0)):
            row = receiver.recv()
            if row is None:
                return
            yield row
        yield {"ok": False, "error": f"stopped after {seconds:.0f} s; run this part alone with more --patience"}
    except EOFError:
        process.join()
        yield {"ok": False, "error": f"the process died with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()
        receiver.close()


def _send_rows(sender: Connection, make_rows: Callable[..., Iterator[Row]], arguments: tuple) -> None:
    """In the child process, send each row to the parent, and then None."""
    try:
        for row in make_rows(*arguments):
            sender.send(row)
    except Exception:
        sender.send({"ok": False, "error": traceback.format_exc()})
    sender.send(None)


def _run_part(part: str, config_file: Path, tiny: bool, seconds: float, passed: dict[str, bool]) -> Iterator[Row]:
    """In the child process, yield a row about the device and then the rows of one part."""
    deadline = perf_counter() + seconds
    if part == "end-to-end":  # JAX would take three quarters of the card, and transformers needs its share
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.55")
    import jax  # only here, so that the parent never holds the card

    from jblend.diagnostics.gpu import engine_parts, parts, products
    from pallas_kernels.attention import ignoring_triton_deprecation

    yield {"device": jax.local_devices()[0].device_kind, "jax": jax.__version__}
    if jax.default_backend() != "gpu" and not tiny:
        yield {"ok": False, "error": "JAX finds no GPU; install jblend[cuda], or try --tiny"}
        return
    setup = parts.Setup(config_file, tiny, deadline, passed)
    by_backend = {"conformance": parts.check_conformance, "engine": engine_parts.correctness, "sweep": parts.sweep}
    once = {
        "products": products.check_products,
        "kernels": parts.time_kernels,
        "end-to-end": engine_parts.end_to_end,
        "throughput": engine_parts.throughput,
    }
    with ignoring_triton_deprecation():
        if part in once:
            yield from once[part](setup)
        else:
            kind, _, backend = part.partition("-")
            yield from by_backend[kind](backend, setup)


def _passed_checks(rows: Sequence[Row]) -> dict[str, bool]:
    """Return, for each back end that `rows` has correctness checks of, whether it passed them all."""
    passed: dict[str, bool] = {}
    for row in rows:
        kind, _, backend = row["part"].partition("-")
        if kind in CORRECTNESS_CHECKS and "ok" in row:
            passed[backend] = passed.get(backend, True) and row["ok"]
    return passed


def _format_row(row: Row) -> str:
    fields = (f"{key}: {value:.4g}" if isinstance(value, float) else f"{key}: {value}" for key, value in row.items())
    return ", ".join(fields)
