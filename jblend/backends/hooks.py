"""Try users' encoders and transforms before they run, and keep their arrays on the device."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jblend import errors
from jblend.backends.calls import Bucketing
from jblend.backends.jax_settings import default_numerics
from jblend.hooks import Encoder, Hook, Place, Transform
from jblend.hooks.contents import Skeleton
from jblend.model.traced_hook import TracedHook
from jblend.model.weights import Model
from jblend.ops.chunks import KV, run_encoder
from jblend.ops.placing import run_transform

HOOKS_ON_DEVICE = 16  # the most recently used
REMEMBERED_CHECKS = 256


class HookRunner:
    """Prepares hooks for the executables that they are compiled into.

    A hook that raised in there would fail the whole batch. So each is first traced alone, with shapes for arrays.
    Other threads may call the `check_` methods while the engine steps.
    """

    def __init__(self, model: Model, bucketing: Bucketing) -> None:
        self._model = jax.eval_shape(lambda model: model, model)
        self._bucketing = bucketing
        self._on_device: OrderedDict[tuple[Skeleton, bytes], TracedHook] = OrderedDict()
        self._passed: set[tuple[object, ...]] = set()

    def on_device(self, hook: Hook) -> TracedHook:
        """Return a hook with its arrays uploaded, the floating ones in the model's dtype."""
        key = (hook._skeleton, hook._fingerprint)
        if key not in self._on_device:
            self._on_device[key] = jax.tree.map(self._upload, TracedHook.of(hook))
            if len(self._on_device) > HOOKS_ON_DEVICE:
                self._on_device.popitem(last=False)
        self._on_device.move_to_end(key)
        return self._on_device[key]

    def check_encoder(self, encoder: Encoder, tokens: int, preamble_tokens: int) -> None:
        """Refuse an encoder that raises on a chunk of so many tokens, or returns something else than its KV."""
        config = self._model.config
        bucket = self._bucketing.whole_chunk(tokens, preamble_tokens)
        past = self._shape(config.layers, preamble_tokens, config.kv_heads, config.head_dim)
        ids = jax.ShapeDtypeStruct((bucket,), np.int32)
        length = jax.ShapeDtypeStruct((), np.int32)
        arguments = (self._model, ids, length, KV(past, past) if preamble_tokens else None)
        self._check("encoder", encoder, run_encoder, arguments, sizes=(bucket, preamble_tokens))

    def check_transform(self, transform: Transform, features: int | None) -> None:
        """Refuse a transform that raises, or returns something else than keys and values."""
        config = self._model.parallel.per_device_config(self._model.config)
        rows = self._bucketing.blocks_at_once * self._bucketing.block
        kv = self._shape(rows, config.kv_heads, config.head_dim)
        by_row = jax.ShapeDtypeStruct((rows,), np.int32)
        feature_rows = None if features is None else self._shape(rows, features)
        rest_of_place = (by_row, by_row, by_row, by_row, feature_rows)

        def run_as_placing_does(hook: TracedHook, kv: jax.Array, layers: jax.Array, rest_of_place: Any) -> Any:
            def one_layer(layer: jax.Array, kv: jax.Array) -> Any:
                return run_transform(hook, kv, kv, Place(layer, *rest_of_place))

            return jax.vmap(one_layer)(layers, kv[None])

        arguments = (kv, jax.ShapeDtypeStruct((1,), np.int32), rest_of_place)
        self._check("transform", transform, run_as_placing_does, arguments, sizes=(features,))

    def _check(self, kind: str, hook: Hook, run: Any, arguments: tuple[Any, ...], sizes: tuple[Any, ...]) -> None:
        key = (kind, hook._skeleton, *sizes)
        if key in self._passed:
            return
        with default_numerics(), errors.running_users_code(f"the {kind} {type(hook).__name__}"):
            jax.eval_shape(run, jax.tree.map(self._shape_on_one_device, TracedHook.of(hook)), *arguments)
        if len(self._passed) >= REMEMBERED_CHECKS:
            self._passed.clear()
        self._passed.add(key)

    def _shape(self, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, self._model.dtype)

    def _dtype_on_device(self, array: Any) -> Any:
        is_floating = jnp.issubdtype(array.dtype, jnp.floating)
        return self._model.dtype if is_floating else jax.dtypes.canonicalize_dtype(array.dtype)

    def _is_by_head(self, array: Any) -> bool:
        config = self._model.config
        return array.shape[-2:] == (config.kv_heads, config.head_dim)

    def _shape_on_one_device(self, array: Any) -> jax.ShapeDtypeStruct:
        shape = array.shape
        if self._is_by_head(array):
            shape = (*shape[:-2], self._model.parallel.per_device_config(self._model.config).kv_heads, shape[-1])
        return jax.ShapeDtypeStruct(shape, self._dtype_on_device(array))

    def _upload(self, array: Any) -> jax.Array:
        parallel = self._model.parallel
        on_host = np.asarray(array).astype(self._dtype_on_device(array))
        if self._is_by_head(array):
            return parallel.device_put_kv(on_host, head_axis=array.ndim - 2)
        return parallel.device_put(on_host, jax.P())
