"""Time one step of training a LoRA adapter through `jblend.ops`, beside the same step in transformers with peft."""

import argparse
import sys
from pathlib import Path

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend.cli.options import SMALL_MODEL
from scripts.benchmarks import training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=SMALL_MODEL)
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()

print(*training.measure(arguments.model, arguments.repeats), sep="\n")
