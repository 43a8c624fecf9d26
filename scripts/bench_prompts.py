"""Measure rounds, or linked encoding, on the second half of a file of questions in SQuAD's form."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend import JblendError
from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import show
from scripts.benchmarks import linking, rounds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=("rounds", "linking"))
parser.add_argument("squad", type=Path)
parser.add_argument("--model", default=SMALL_MODEL)
parser.add_argument("--conversations", type=int, default=2, help="for `rounds`")
parser.add_argument("--questions", type=int, default=60, help="for `linking`")
arguments = parser.parse_args()

try:
    with TemporaryDirectory(prefix="bench-prompts-") as scratch:
        if arguments.part == "rounds":
            lines = rounds.measure(arguments.model, arguments.squad, Path(scratch), arguments.conversations)
        else:
            lines = linking.measure(arguments.model, arguments.squad, arguments.questions)
        for line in lines:
            show(line)
except JblendError as error:
    raise SystemExit(error) from None
