"""Measure LangChain and LlamaIndex against a server that detects documents, and against one that does not."""

import argparse
import sys
from pathlib import Path

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend import JblendError
from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import progress, show
from scripts.benchmarks.frameworks import compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="of .txt or .md files")
parser.add_argument("--model", default=SMALL_MODEL)
parser.add_argument("--store", type=Path, help="keep the store here, so that a second run need not index")
parser.add_argument("--questions", type=int, default=8)
parser.add_argument("--tokens", type=int, default=2000, help="of passages in a prompt")
arguments = parser.parse_args()

try:
    with progress():
        for line in compare(arguments.folder, arguments.model, arguments.store, arguments.questions, arguments.tokens):
            show(line)
except JblendError as error:
    raise SystemExit(error) from None
