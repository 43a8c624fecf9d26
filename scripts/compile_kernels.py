"""With no GPU, compile the kernels and the steps of large models down to ptxas. Fails on a spill or a copy."""

import argparse
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TARGETS = ("mosaic:sm_90", "triton:sm_90", "triton:sm_89", "triton:sm_80", "triton:sm_100", "triton:sm_120")
BLACKWELL = ("sm_100", "sm_120")  # their programs have four layers, which run the same code, to keep CI short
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
    checks = [
        compiling.check_kernels(card, backend, brief),
        compiling.check_programs(card, backend, ONE_CARD_CONFIG, layers=4 if architecture in BLACKWELL else None),
        compiling.check_options(card, backend, ONE_CARD_CONFIG),
    ]
    if architecture == "sm_90" and not brief:
        checks.append(compiling.check_tensor_parallel(card, backend, TENSOR_PARALLEL_CONFIG))
    passed = True
    for report, faults in itertools.chain(*checks):
        print(f"{target}: {report}", *(f"    FAILED: {fault}" for fault in faults), sep="\n", flush=True)
        if faults:
            passed = False
    return passed


def check_in_subprocess(target: str) -> bool:
    """Run `check` in a process of its own, whose complaints about the missing GPU are shown only if it fails."""
    process = subprocess.run([sys.executable, __file__, target, *sys.argv[1:]], stderr=subprocess.PIPE, text=True)
    if process.returncode:
        print(f"{target} FAILED\n{process.stderr[-3000:]}", flush=True)
    return process.returncode == 0


def main() -> bool:
    """Check the target on the command line, or all of them side by side. Returns whether all passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, help="by default, all")
    parser.add_argument(
        "--brief", action="store_true", help="only sm_90, half of the kernels' 16-bit shapes, and one card"
    )
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    if arguments.target:
        return check(arguments.target, arguments.brief)
    targets = [target for target in TARGETS if target.endswith("sm_90") or not arguments.brief]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, len(targets))) as workers:
        return all(list(workers.map(check_in_subprocess, targets)))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
