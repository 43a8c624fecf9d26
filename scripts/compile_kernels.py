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
WHOLE, SPLIT = CONFIGS / "llama-3.1-8b.json", CONFIGS / "qwen3-32b.json"


def check(target: str) -> bool:
    from jblend.diagnostics.gpu import compiling
    from pallas_kernels.offline import CARDS

    (backend, architecture), passed = target.split(":"), True
    card = CARDS[architecture]
    for line, faults in itertools.chain(
        compiling.check_kernels(card, backend, given.brief),
        compiling.check_programs(card, backend, WHOLE, 4 if architecture in BLACKWELL else None),
        compiling.check_options(card, backend, WHOLE),
        compiling.check_split(card, backend, SPLIT) if architecture == "sm_90" and not given.brief else (),
    ):
        print(f"{target}: {line}", *(f"    FAILED: {fault}" for fault in faults), sep="\n", flush=True)
        passed &= not faults
    return passed


def check_apart(target: str) -> bool:
    """In a process of its own, whose complaints about the missing GPU are shown only if it fails."""
    done = subprocess.run([sys.executable, __file__, target, *sys.argv[1:]], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        print(f"{target} FAILED\n{done.stderr[-3000:]}", flush=True)
    return not done.returncode


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", nargs="?", choices=TARGETS, help="by default, all")
parser.add_argument("--brief", action="store_true", help="only sm_90, half of the kernels' 16-bit shapes, and one card")
given = parser.parse_args()
targets = [each for each in TARGETS if each.endswith("sm_90") or not given.brief]
os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
with ThreadPoolExecutor(min(os.cpu_count() or 1, len(targets))) as workers:
    sys.exit(not (check(given.target) if given.target else all(list(workers.map(check_apart, targets)))))
