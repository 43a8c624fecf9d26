"""The steps of blending as pure, jitted functions, usable with no engine. docs/ops.md has a worked example.

`prefill` and `blend` need no pool, and can be differentiated. The others are the engine's steps over pages.
In order: `encode` each document alone, `place` its KV in the prompt, `probe` with the question and take each token's
`importance`, then `step` over the chosen tokens and the question. A call that returns a pool consumes the one it got.
"""

from jblend.model.batch import Run, batch
from jblend.model.loading import load
from jblend.model.pool import new_pool
from jblend.ops.blending import blend, embed, prefill, to_transformers
from jblend.ops.chunks import KV, encode
from jblend.ops.placing import place
from jblend.ops.probing import importance, probe
from jblend.ops.stepping import logits, step

__all__ = [
    "KV",
    "Run",
    "batch",
    "blend",
    "embed",
    "encode",
    "importance",
    "load",
    "logits",
    "new_pool",
    "place",
    "prefill",
    "probe",
    "step",
    "to_transformers",
]
