"""With no GPU, compile the kernels and the steps of large models down to ptxas. Fails on a spill or a copy."""

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

# Each target, with the indices of the shapes in `check_kernels` that --brief keeps for it. Triton's targets share out
# all with heads of 64 and 128. Heads of 96 and 256 come after those: from 8 on for Mosaic, and from 10 on for Triton.
BRIEF_SHAPES = {
    "mosaic:sm_90": (2, 5, 8, 15),
    "triton:sm_90": (2, 7),
    "triton:sm_89": (4, 9, 12),
    "triton:sm_80": (3, 8, 15),
    "triton:sm_100": (1, 6),
    "triton:sm_120": (0, 5),
}
BRIEF_PRODUCTS = (1, 4, 9, 11)  # indices into `PRODUCTS`: a matrix and experts, each of FP8 and of int4
TARGETS = tuple(BRIEF_SHAPES)
BLACKWELL = ("sm_100", "sm_120")
FEW_LAYERS = 4  # they run the same code as all 32, and compile sooner
CONFIGS = Path(__file__).resolve().parents[1] / "configs"
ONE_CARD_CONFIG = CONFIGS / "llama-3.1-8b.json"
TENSOR_PARALLEL_CONFIG = CONFIGS / "qwen3-32b.json"


def check(target: str, brief: bool) -> bool:
    """Compile everything for one "backend:architecture", print the findings, and return whether none has a fault."""
    # These load jax, which must come after `main` has set the environment.
    from jblend.diagnostics.gpu import compiling
    from pallas_kernels.offline import CARDS

    backend, architecture = target.split(":")
    card = CARDS[architecture]
    checks = [compiling.check_kernels(card, backend, BRIEF_SHAPES[target] if brief else None)]
    if target == "triton:sm_90" or (backend == "triton" and not brief):
        checks.append(compiling.check_products(card, BRIEF_PRODUCTS if brief else None))
    if architecture == "sm_90" or not brief:
        layers = FEW_LAYERS if brief or architecture in BLACKWELL else None
        checks.append(compiling.check_programs(card, backend, ONE_CARD_CONFIG, layers))
    if target == "triton:sm_90" or not brief:
        checks.append(compiling.check_options(card, backend, ONE_CARD_CONFIG))
    if architecture == "sm_90" and not brief:
        checks.append(compiling.check_tensor_parallel(card, backend, TENSOR_PARALLEL_CONFIG))
    return print_findings(target, itertools.chain(*checks))


def check_model(target: str, config_file: Path, layers: int | None, memory_fraction: float, only: list[str]) -> bool:
    """Compile one model's executables for a target, print the findings, and return whether none has a fault."""
    from jblend.diagnostics.gpu import compiling, fitting
    from jblend.errors import JblendError
    from pallas_kernels.offline import CARDS

    backend, architecture = target.split(":")
    try:
        config = compiling.read_config(config_file, layers)
        return print_findings(target, fitting.check_model(CARDS[architecture], backend, config, memory_fraction, only))
    except JblendError as error:
        sys.exit(str(error))


def print_findings(target: str, findings: Iterable[tuple[str, list[str]]]) -> bool:
    """Print each report and its faults as it comes. Returns whether none has a fault."""
    passed = True
    for report, faults in findings:
        print(f"{target}: {report}", *(f"    FAILED: {fault}" for fault in faults), sep="\n", flush=True)
        if faults:
            passed = False
    return passed


def check_in_subprocess(target: str, brief: bool) -> bool:
    """Run `check` in a process of its own, whose complaints about the missing GPU are shown only if it fails."""
    command = [sys.executable, __file__, target, *(["--brief"] if brief else [])]
    process = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if process.returncode:
        print(f"{target} FAILED\n{process.stderr[-3000:]}", flush=True)
    return process.returncode == 0


def main() -> bool:
    """Check the targets on the command line, side by side. Returns whether all passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"by default, all: {', '.join(TARGETS)}")
    parser.add_argument(
        "--brief", action="store_true", help="a few shapes a target, and short programs for sm_90 alone"
    )
    model = parser.add_argument_group("to see whether a model fits one card, with one TARGET")
    model.add_argument("--model", type=Path, metavar="CONFIG", help="its config.json")
    model.add_argument("--layers", type=int, help="keep only so many, for a quick look at spills and copies")
    model.add_argument("--program", action="append", default=[], help="only this one, such as step; may be repeated")
    model.add_argument("--memory-fraction", type=float, default=0.75, help="as XLA_PYTHON_CLIENT_MEM_FRACTION")
    arguments = parser.parse_args()
    targets = arguments.targets or TARGETS
    if not set(targets) <= set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    if arguments.model and len(targets) != 1:
        parser.error("--model takes one target, such as mosaic:sm_90")
    if not 0 < arguments.memory_fraction <= 1:
        parser.error("--memory-fraction must be above 0, and at most 1")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    if arguments.model:
        return check_model(targets[0], arguments.model, arguments.layers, arguments.memory_fraction, arguments.program)
    if len(targets) == 1:
        return check(targets[0], arguments.brief)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, len(targets))) as workers:
        return all(list(workers.map(partial(check_in_subprocess, brief=arguments.brief), targets)))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
