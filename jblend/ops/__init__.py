"""The method's steps as pure, jitted functions, usable with no engine. Each call that returns a pool consumes one."""

from jblend.model.batch import Run, batch
from jblend.model.loading import load
from jblend.model.pool import new_pool
from jblend.ops.chunks import KV, encode
from jblend.ops.placing import place
from jblend.ops.probing import importance, probe
from jblend.ops.stepping import logits, step

__all__ = ["KV", "Run", "batch", "encode", "importance", "load", "logits", "new_pool", "place", "probe", "step"]
