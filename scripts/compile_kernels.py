"""With no GPU, compile the kernels and the steps of large models down to ptxas. Fails on a spill or a copy."""

import argparse
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

# Each target, with the kernels' shapes that --brief keeps for it. Triton's targets share all of them out.
BRIEF_SHAPES = {
    "mosaic:sm_90": slice(2, None, 3),
    "triton:sm_90": slice(2, None, 5),
    "triton:sm_89": slice(4, None, 5),
    "triton:sm_80": slice(3, None, 5),
    "triton:sm_100": slice(1, None, 5),
    "triton:sm_120": slice(0, None, 5),
}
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
    checks = [compiling.check_kernels(card, backend, BRIEF_SHAPES[target] if brief else slice(None))]
    if architecture == "sm_90" or not brief:
        layers = FEW_LAYERS if brief or architecture in BLACKWELL else None
        checks.append(compiling.check_programs(card, backend, ONE_CARD_CONFIG, layers))
    if target == "triton:sm_90" or not brief:
        checks.append(compiling.check_options(card, backend, ONE_CARD_CONFIG))
    if architecture == "sm_90" and not brief:
        checks.append(compiling.check_tensor_parallel(card, backend, TENSOR_PARALLEL_CONFIG))
    passed = True
    for report, faults in itertools.chain(*checks):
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
    parser.add_argument("--brief", action="store_true", help="two shapes a target, and short programs for sm_90 alone")
    arguments = parser.parse_args()
    targets = arguments.targets or TARGETS
    if not set(targets) <= set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    if len(targets) == 1:
        return check(targets[0], arguments.brief)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, len(targets))) as workers:
        return all(list(workers.map(partial(check_in_subprocess, brief=arguments.brief), targets)))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
