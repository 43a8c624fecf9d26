"""Measure `weight_dtype="int8"`: its memory, its distance from float32, and its speed beside llama.cpp's Q8_0.

python -m scripts.benchmarks.quantized quality
python -m scripts.benchmarks.quantized speed --llama llama-server
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np

from jblend import Engine, Prompt
from jblend.cli.options import EVERYDAY_MODEL
from jblend.diagnostics import speed
from jblend.diagnostics.speed import FULL_PREFILL, Case, Workload
from jblend.model.checkpoint import Checkpoint
from jblend.selectors import FullPrefill
from jblend.text import sample
from scripts.benchmarks import llama_cpp, peers

WINDOW = 512  # tokens scored at a time


def quality(model: str, text: str, tokens: int) -> None:
    """Print the weights' size, and the KL divergence from float32's next token to int8's over a text."""
    exact, rounded = (Engine.from_pretrained(model, dtype="float32", weight_dtype=each) for each in (None, "int8"))
    ids = exact.input_processor.tokenize_document(text)[:tokens]
    divergences = []
    agreements = []
    for start in range(0, len(ids) - 1, WINDOW):
        first, *rest = ids[start : start + WINDOW]
        prompt = Prompt.from_ids((), [], [first])
        wanted, got = (engine.score(prompt, rest, FullPrefill()) for engine in (exact, rounded))
        divergences += (np.exp(wanted) * (wanted - got)).sum(-1).tolist()
        agreements += (wanted.argmax(-1) == got.argmax(-1)).tolist()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(rounded.info.model))
    in_bfloat16 = 2 * sum(leaf.size for leaf in jax.tree.leaves(exact.info.model))
    print(f"weights: {size / 1e6:,.0f} MB, {size / in_bfloat16:.1%} of bfloat16's")
    print(
        f"over {len(divergences):,} tokens: mean KL {np.mean(divergences):.5f}, 99th percentile "
        f"{np.percentile(divergences, 99):.5f}, the same top token {np.mean(agreements):.1%}"
    )


def side_by_side(model: str, workload: Workload, repeats: int, llama_server: str | None) -> Iterator[str]:
    """Yield tokens a second for int8, for 16-bit weights and for llama.cpp's Q8_0, which take turns."""
    threads = peers.usable_cores()
    cases: dict[str, Case] = {}
    for weight_dtype in (None, "int8"):
        engine = Engine.from_pretrained(model, dtype="float32", weight_dtype=weight_dtype, prefix_cache=False)
        cases[f"jblend {weight_dtype or 'unquantized'}"] = speed.engine_cases(engine, workload, (), False)[FULL_PREFILL]
    context = workload.prompt_tokens + workload.decode_tokens + 2
    with ExitStack() as stack:
        for flash in (True, False) if llama_server else ():
            server = llama_cpp.running(str(llama_server), Checkpoint.open(model), "q8_0", threads, context, flash)
            case = peers.llama_case(stack.enter_context(server), engine, workload, time_prefill=False)
            cases[f"llama.cpp -fa {flash:d} Q8_0"] = case
        timings = speed.time_in_turns(cases, repeats)
    for name, timing in timings.items():
        prefill = f", prefills {workload.prompt_tokens / timing['first_token']:,.0f}" if "first_token" in timing else ""
        yield f"{name}: decodes {1 / timing['decode']:.1f} tokens/s{prefill}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("--model", default=EVERYDAY_MODEL)
    parser.add_argument("--text", type=Path, help="for quality; by default the sample documents")
    parser.add_argument("--tokens", type=int, default=2048, help="for quality")
    parser.add_argument("--chunks", type=int, default=10, help="for speed; of 200 tokens each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama", default=shutil.which("llama-server"), help="llama.cpp's server; needs `gguf` too")
    arguments = parser.parse_args()
    if arguments.what == "quality":
        text = arguments.text.read_text() if arguments.text else "\n\n".join(sample.documents())
        quality(arguments.model, text, arguments.tokens)
    else:
        print(*side_by_side(arguments.model, Workload(arguments.chunks), arguments.repeats, arguments.llama), sep="\n")
