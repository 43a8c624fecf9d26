"""Measure the chunk store. It works in a temporary folder under the current one, so start it on the disk to test."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend import JblendError
from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import progress, show
from scripts.benchmarks.store import PARTS, Setup

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=PARTS)
parser.add_argument("--model", default=SMALL_MODEL)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--squad", type=Path, help="for `bits`: questions in SQuAD's form")
parser.add_argument("--questions", type=int, default=30)
arguments = parser.parse_args()

try:
    with progress(), TemporaryDirectory(prefix="bench-store-", dir=".") as scratch:
        setup = Setup(arguments.model, Path(scratch), arguments.repeats, arguments.squad, arguments.questions)
        for line in PARTS[arguments.part](setup):
            show(line)
except JblendError as error:
    raise SystemExit(error) from None
