"""Everything worth doing on a GPU, with random weights and no network, in parts that fail alone."""

import json
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jblend.engine import Engine
from jblend.evaluation import speed
from pallas_kernels import conformance
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import TOLERANCE, Case

Row = dict[str, Any]


def check_kernels(config: Path, tiny: bool) -> Iterator[Row]:
    cases = (
        [Case(((20, 100), (1, 70)), kv_heads=1)]
        if tiny
        else [Case(((32, 32768), (1, 9000), (300, 2000)), head_dim=128)]
    )
    for case in cases:
        given = conformance.inputs(case)
        for op in ("attention", "importance"):
            got = conformance.compute(Kernels("triton", interpret=tiny), op, given)
            error = conformance.error(got, conformance.expected(op, given))
            yield {"op": op, "error": error, "ok": error < TOLERANCE[case.dtype]}


def time_first_token(config: Path, tiny: bool) -> Iterator[Row]:
    engine = Engine.from_pretrained(config, random_weights=True)
    workload = (
        speed.Workload(4, 16, decode_tokens=2, random_ids=True) if tiny else speed.Workload(10, 1000, random_ids=True)
    )
    for name, timing in speed.alternate(speed.engine_cases(engine, workload, (0.15, 0.5), cold=False), 3).items():
        yield {"case": name} | timing


PARTS: dict[str, Callable[[Path, bool], Iterator[Row]]] = {"conformance": check_kernels, "end-to-end": time_first_token}


def run(parts: Sequence[str], config: Path, tiny: bool, output: Path) -> bool:
    report: dict[str, Any] = {"version": 1, "device": jax.devices()[0].device_kind, "jax": jax.__version__}
    for part in parts:
        report[part] = []
        try:
            for row in PARTS[part](config, tiny):
                print(part, row, flush=True)
                report[part].append(row)
        except Exception:
            report[part].append({"ok": False, "error": traceback.format_exc()})
            traceback.print_exc()
        output.write_text(json.dumps(report, indent=1))
    return all(row.get("ok", True) for part in parts for row in report[part])
