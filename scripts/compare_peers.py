"""Time jblend beside transformers, llama.cpp and the CPU's ceilings: one run, the same model, prompts and threads."""

import argparse
import shutil
import sys
from pathlib import Path

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend import JblendError
from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import progress, show
from jblend.diagnostics.speed import Workload
from scripts.benchmarks.peers import compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=SMALL_MODEL)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--chunks", type=int, default=10, help="of 200 tokens each")
parser.add_argument("--random-ids", action="store_true")
parser.add_argument("--halves", nargs="*", choices=["bfloat16", "float16"], default=["bfloat16"], help="more types")
parser.add_argument("--llama", default=shutil.which("llama-server"), help="llama.cpp's server; it needs `gguf` too")
parser.add_argument("--compile", action="store_true", help="also torch.compile, which takes minutes to start")
arguments = parser.parse_args()

try:
    with progress():
        if not arguments.llama:
            show("llama-server is not on the path, so llama.cpp is left out; see --llama")
        workload = Workload(arguments.chunks, random_ids=arguments.random_ids)
        report = compare(
            arguments.model, workload, arguments.repeats, arguments.halves, arguments.llama, arguments.compile
        )
        show(*report)
except JblendError as error:
    sys.exit(str(error))
