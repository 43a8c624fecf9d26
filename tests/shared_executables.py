"""Let engines of equal shapes share their executables within a process, since tracing is most of a test's time.

Each engine still looks an executable up, and counts it as compiled, exactly as it would alone.
A test that counts JAX's own compiles, or changes how things are traced or compiled, is marked `own_executables`.
"""

from collections import OrderedDict
from types import SimpleNamespace

import jax

from jblend.backends.executables import jitted

CAPACITY = 400  # each takes some of the process's memory mappings
_shared = OrderedDict()


def sharing_jitted(program, host, static):
    """Stands in for `jitted`. Its `lower` and `compile` do their work once for each set of shapes."""
    function = jitted(program, host, static)

    def lower(*arguments):
        leaves, tree = jax.tree.flatten((arguments, host))  # the tree has the model's config and kernels
        shapes = tuple((leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) for leaf in leaves)
        key = program, tuple(static.items()), tree, shapes
        if key in _shared:
            _shared.move_to_end(key)
            return SimpleNamespace(compile=lambda options, compiled=_shared[key]: compiled)
        if len(_shared) > CAPACITY:
            _shared.popitem(last=False)
        lowered = function.lower(*arguments)
        return SimpleNamespace(compile=lambda options: _shared.setdefault(key, lowered.compile(options)))

    return SimpleNamespace(lower=lower, trace=function.trace)
