"""Check the kernels on a GPU, then time them and a random Llama-3.1-8B-shaped model. Needs no network or install."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from jblend.evaluation import gpu_check  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true")
parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
arguments = parser.parse_args()
config = ROOT / "configs" / ("tiny.json" if arguments.tiny else "llama-3.1-8b.json")
sys.exit(not gpu_check.run(list(gpu_check.PARTS), config, arguments.tiny, arguments.output))
