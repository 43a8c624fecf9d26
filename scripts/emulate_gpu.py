"""On a CPU, answer a short blended prompt with real weights in a GPU's form, and compare with XLA. It takes minutes.

That form is unrolled layers, bfloat16, pages of 64, a GPU's buckets, and the Triton kernels, here interpreted.
"""

import argparse
import sys
from typing import Any

import numpy as np

from jblend import Completion, Engine, JblendError, Prompt, Sampling
from jblend.cli.options import SMALL_MODEL
from jblend.cli.terminal import progress, show
from jblend.config.settings import Settings
from pallas_kernels.conformance import TOLERANCE, error

DOCUMENTS = [
    "The bakery on Mill Lane opens at six in the morning, and sells rye bread until it runs out.",
    "The ferry to the mainland leaves from the north pier at noon. It takes bicycles, but no cars.",
    "The lighthouse was built in 1871, and its keeper's cottage is now a small museum of shipwrecks.",
]
PROMPT = Prompt(system="Answer from the documents.", documents=DOCUMENTS, question="When does the ferry leave?")
SAMPLING = Sampling(12, logits=True)
MAX_ERROR = 2 * TOLERANCE["bfloat16"]
SIZES: dict[str, Any] = {"pages": 8, "max_sequences": 2, "max_model_len": 512}


def logit_error(emulated: Completion, reference: Completion) -> float:
    """Compare two answers' logits, up to and including the first token at which they part."""
    assert emulated.logits is not None and reference.logits is not None
    length = min(len(emulated.logits), len(reference.logits))
    common_tokens = int(np.equal(emulated.token_ids[:length], reference.token_ids[:length]).cumprod().sum())
    rows = min(length, common_tokens + 1)
    return error(emulated.logits[:rows], reference.logits[:rows])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=SMALL_MODEL)
model = parser.parse_args().model

try:
    with progress():
        engine = Engine.from_settings(model, Settings.parse(SIZES), emulate_gpu=True)
        emulated = engine.generate(PROMPT, SAMPLING)
        usage = emulated.usage
        show(f"{engine}: {emulated.text!r}, recomputing {usage.recomputed} tokens and reusing {usage.reused}")
        gaps = {}
        for dtype in ("bfloat16", "float32"):
            xla = Engine.from_pretrained(model, dtype=dtype, attention="xla", **SIZES).generate(PROMPT, SAMPLING)
            gaps[dtype] = logit_error(emulated, xla)
            same = len(set(emulated.blend.recomputed) & set(xla.blend.recomputed))
            show(f"XLA in {dtype}: {xla.text!r}; {same} of the same tokens; logits off by {gaps[dtype]:.1e}")
except JblendError as failure:
    sys.exit(str(failure))
if gaps["bfloat16"] > MAX_ERROR:
    sys.exit(f"that is over bfloat16's limit of {MAX_ERROR:.0e}")
