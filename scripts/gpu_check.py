"""Check, tune and time the kernels on a GPU, then a random Llama-3.1-8B-shaped model. Needs no network or install."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from jblend.diagnostics.gpu import check  # noqa: E402

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", action="append", choices=check.PART_SECONDS, help="repeat it for several; by default, all"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes in the interpreters, for a CPU")
    parser.add_argument("--patience", type=float, default=1, help="a factor on each part's time limit")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    arguments = parser.parse_args()
    config = ROOT / "configs" / ("tiny.json" if arguments.tiny else "llama-3.1-8b.json")
    parts = arguments.part or list(check.PART_SECONDS)
    passed = check.run(parts, config, arguments.tiny, arguments.patience, arguments.output)
    sys.exit(0 if passed else 1)
