"""Run the parts of the GPU check, each in a process of its own: a fault on a card ends or hangs its whole process."""

import json
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

from jblend.host.files import read_json

Row = dict[str, Any]

# The seconds that each part may take. The checks come first: what fails them is not timed.
LIMITS = {
    "conformance-triton": 45,
    "conformance-mosaic": 45,
    "engine-triton": 80,
    "engine-mosaic": 80,
    "sweep-triton": 65,
    "sweep-mosaic": 55,
    "kernels": 70,
    "end-to-end": 190,
    "throughput": 150,
}
CHECKS = ("conformance", "engine")  # of each back end
# For an H100: the row, its figure, and the goal. The best back end counts.
TARGETS = (
    ("ratio 0.05", "times_sooner", "at least", 10),
    ("ratio 0.15", "times_sooner", "at least", 4.5),
    ("ratio 0.5", "times_sooner", "at least", 1.8),
    ("all positions", "times_the_baseline", "at least", 0.85),
    ("15% of positions", "times_the_baseline", "at least", 1.8),
    ("decode", "of_bandwidth", "at least", 0.75),
    ("importance", "ms", "under", 0.25),
)


def run(parts: Sequence[str], config_file: Path, tiny: bool, patience: float, output: Path) -> bool:
    """Print every row and keep `output` up to date. Returns whether nothing failed; a missed target is no failure."""
    # JAX would take three quarters of the card, and transformers needs its share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.55")
    earlier = read_json(output, optional=True) if output.is_file() and output.stat().st_size else {}
    rows: list[Row] = earlier.get("rows", []) if earlier.get("tiny") == tiny else []
    needed = with_checks(parts, {row["part"] for row in rows})
    rows = [row for row in rows if row["part"] not in needed]
    for part in filter(needed.__contains__, LIMITS):
        print(f"\n{part}", flush=True)
        seconds = LIMITS[part] * patience * (5 if tiny else 1)
        for row in apart(_rows_of, (part, config_file, tiny, seconds, _conforms(rows)), seconds):
            print(
                "  " + ", ".join(f"{k}: {v:.4g}" if isinstance(v, float) else f"{k}: {v}" for k, v in row.items()),
                flush=True,
            )
            rows.append({"part": part} | row)
            output.write_text(json.dumps({"version": 1, "tiny": tiny, "rows": rows}, indent=1))
    print("\ntargets, on an H100", *verdicts([] if tiny else rows), sep="\n  ")
    return all(row.get("ok", True) for row in rows if row["part"] in needed)


def with_checks(parts: Sequence[str], done: set[str]) -> set[str]:
    """Add the checks that timing needs: any that are not `done`, and for a sweep those of its back end again."""
    checks = {part for part in LIMITS if part.startswith(CHECKS)}
    needed = set(parts) | (checks - done if set(parts) - checks else set())
    return needed | {part.replace("sweep", kind) for part in parts for kind in CHECKS}


def verdicts(rows: Sequence[Row]) -> Iterator[str]:
    for name, figure, side, goal in TARGETS:
        values = [row[figure] for row in rows if name in (row.get("case"), row.get("workload")) and figure in row]
        best = (min if side == "under" else max)(values, default=None)
        found = (
            "not measured"
            if best is None
            else f"{best:.3g}, {'met' if (best < goal) == (side == 'under') else 'MISSED'}"
        )
        yield f"{name}, {figure.replace('_', ' ')} {side} {goal}: {found}"


def apart(rows_of: Callable[..., Iterator[Row]], arguments: tuple, seconds: float) -> Iterator[Row]:
    """The rows that a new process yields in time, then a failing one if it raised, died or hung."""
    context, deadline = multiprocessing.get_context("spawn"), perf_counter() + seconds
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_rows, args=(sender, rows_of, arguments))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - perf_counter(), 0)):
            if (row := receiver.recv()) is None:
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


def _send_rows(sender: Connection, rows_of: Callable[..., Iterator[Row]], arguments: tuple) -> None:
    try:
        for row in rows_of(*arguments):
            sender.send(row)
    except Exception:
        sender.send({"ok": False, "error": traceback.format_exc()})
    sender.send(None)


def _rows_of(part: str, config_file: Path, tiny: bool, seconds: float, conforms: dict[str, bool]) -> Iterator[Row]:
    deadline = perf_counter() + seconds
    import jax  # only here, so that the parent never holds the card

    from jblend.diagnostics.gpu import engine_parts, parts
    from pallas_kernels.attention import ignoring_triton_deprecation

    yield {"device": jax.local_devices()[0].device_kind, "jax": jax.__version__}
    if jax.default_backend() != "gpu" and not tiny:
        yield {"ok": False, "error": "JAX finds no GPU; install jblend[cuda], or try --tiny"}
        return
    setup, (kind, _, backend) = parts.Setup(config_file, tiny, deadline, conforms), part.partition("-")
    of_a_backend = {"conformance": parts.conform, "engine": engine_parts.correctness, "sweep": parts.sweep}
    others = {"kernels": parts.kernels, "end-to-end": engine_parts.end_to_end, "throughput": engine_parts.throughput}
    with ignoring_triton_deprecation():
        yield from others[part](setup) if part in others else of_a_backend[kind](backend, setup)


def _conforms(rows: Sequence[Row]) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for row in rows:
        kind, _, backend = row["part"].partition("-")
        if kind in CHECKS and "ok" in row:
            found[backend] = found.get(backend, True) and row["ok"]
    return found
