"""The steps of blending as pure, jitted functions, usable with no engine. docs/ops.md has a worked example.

In order: `encode` each document alone, `place` its KV in the prompt, `probe` with the question and take each token's
`importance`, then `step` over the chosen tokens and the question. A call that returns a pool consumes the one it got.
"""

from jblend.model.batch import Run, batch
from jblend.model.loading import load
from jblend.model.pool import new_pool
from jblend.ops.chunks import KV, encode
from jblend.ops.placing import place
from jblend.ops.probing import importance, probe
from jblend.ops.stepping import logits, step

__all__ = ["KV", "Run", "batch", "encode", "importance", "load", "logits", "new_pool", "place", "probe", "step"]
