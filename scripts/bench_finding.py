"""Time the finding of indexed text in a prompt, and measure its memory. It needs no model."""

import argparse
import sys
from pathlib import Path

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from scripts.benchmarks import finding

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--indexed-tokens", type=int, default=finding.INDEXED_TOKENS)
parser.add_argument("--prompt-tokens", type=int, default=finding.PROMPT_TOKENS)

if __name__ == "__main__":  # it starts processes, which import this file
    arguments = parser.parse_args()
    print(*finding.measure(arguments.indexed_tokens, arguments.prompt_tokens), sep="\n")
