"""On a CPU, answer a short blended prompt with real weights in a GPU's form, and compare with XLA. It takes minutes.

That form is unrolled layers, bfloat16, pages of 64, a GPU's buckets, and the Triton kernels, here interpreted.
"""

import argparse
import sys

import numpy as np

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import progress, show
from jblend.config.settings import Settings
from jblend.engine.startup import start
from pallas_kernels.conformance import TOLERANCE, error

DOCUMENTS = [
    "The bakery on Mill Lane opens at six in the morning, and sells rye bread until it runs out.",
    "The ferry to the mainland leaves from the north pier at noon. It takes bicycles, but no cars.",
    "The lighthouse was built in 1871, and its keeper's cottage is now a small museum of shipwrecks.",
]
PROMPT = Prompt(system="Answer from the documents.", documents=DOCUMENTS, question="When does the ferry leave?")
SIZES = {"pages": 8, "max_sequences": 2, "max_model_len": 512}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=SMALL_MODEL)
given = parser.parse_args()

try:
    with progress():
        started = start(given.model, Settings.parse(SIZES), emulate_gpu=True)
        engine = Engine(started.processors[0], started.loop)
        done = engine.generate(PROMPT, Sampling(12, logits=True))
        show(f"{engine}: {done.text!r}, recomputing {done.usage.recomputed} tokens and reusing {done.usage.reused}")
        gaps = {}
        for dtype in ("bfloat16", "float32"):
            xla = Engine.from_pretrained(given.model, dtype=dtype, attention="xla", **SIZES)
            other = xla.generate(PROMPT, Sampling(12, logits=True))
            assert done.logits is not None and other.logits is not None
            rows = min(len(done.logits), len(other.logits))
            rows = min(rows, 1 + int(np.equal(done.token_ids[:rows], other.token_ids[:rows]).cumprod().sum()))
            gaps[dtype] = error(done.logits[:rows], other.logits[:rows])
            same = len(set(done.blend.recomputed) & set(other.blend.recomputed))
            show(f"XLA in {dtype}: {other.text!r}; {same} of the same tokens; logits off by {gaps[dtype]:.1e}")
except JblendError as failure:
    sys.exit(str(failure))
if gaps["bfloat16"] > (limit := 2 * TOLERANCE["bfloat16"]):
    sys.exit(f"that is over bfloat16's limit of {limit:.0e}")
