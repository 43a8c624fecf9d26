"""An encoder or a transform as an argument of a jitted function."""

from typing import Any

import jax
from flax import struct
from jax import P

from jblend.hooks import Hook
from jblend.hooks.contents import Skeleton
from jblend.model.parallel import split_on_axis
from jblend.model.weights import Model


@struct.dataclass
class TracedHook:
    """A pytree whose leaves are a hook's arrays. The rest of the hook is static."""

    arrays: dict[str, Any]
    skeleton: Skeleton = struct.field(pytree_node=False)

    @staticmethod
    def of(hook: Hook) -> "TracedHook":
        return TracedHook(hook._arrays(), hook._skeleton)

    @property
    def hook(self) -> Any:
        """The hook itself, with these arrays in its fields."""
        return self.skeleton.without_arrays._with_arrays(self.arrays)


def head_specs(model: Model, hooks: Any) -> Any:
    """Return a partition spec for each array: those that end in [kv_heads, head_dim] are split as the KV is."""
    by_head = (model.config.kv_heads * model.parallel.kv_head_copies, model.config.head_dim)

    def spec(array: Any) -> P:
        return split_on_axis(array.ndim - 2) if array.shape[-2:] == by_head else P()

    return jax.tree.map(spec, hooks)
