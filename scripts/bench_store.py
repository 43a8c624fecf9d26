"""Measure the chunk store. It works in a temporary folder under the current one, so start it on the disk to test."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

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
given = parser.parse_args()

try:
    with progress(), TemporaryDirectory(prefix="bench-store-", dir=".") as scratch:
        for line in PARTS[given.part](Setup(given.model, Path(scratch), given.repeats, given.squad, given.questions)):
            show(line)
except JblendError as error:
    raise SystemExit(error) from None
