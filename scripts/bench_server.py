"""Measure the server: under load, its added latency, and its scores in lm-eval."""

import argparse
import sys
from pathlib import Path

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import progress, show
from scripts.benchmarks.server import PARTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=PARTS)
parser.add_argument("--model", default=SMALL_MODEL)
arguments = parser.parse_args()

with progress():
    for line in PARTS[arguments.part](arguments.model):
        show(line)
