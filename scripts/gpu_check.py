"""Check, tune and time the kernels on a GPU, then a random Llama-3.1-8B-shaped model. Needs no network or install."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from jblend.diagnostics.gpu import check  # noqa: E402

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=check.LIMITS, help="repeat it for several; by default, all")
    parser.add_argument("--tiny", action="store_true", help="small sizes in the interpreters, for a CPU")
    parser.add_argument("--patience", type=float, default=1, help="a factor on each part's time limit")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    given = parser.parse_args()
    config = ROOT / "configs" / ("tiny.json" if given.tiny else "llama-3.1-8b.json")
    sys.exit(not check.run(given.part or list(check.LIMITS), config, given.tiny, given.patience, given.output))
