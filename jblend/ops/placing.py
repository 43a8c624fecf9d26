"""Put cached KV into the pool, at any position."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jblend.errors import JblendError
from jblend.hooks import Place
from jblend.model.batch import Batch, kv_slots
from jblend.model.parallel import split_on_axis
from jblend.model.pool import Pool, read_kv, set_probe_mask, write_kv
from jblend.model.rope import LayerRopes, RopeTables, apply_rope
from jblend.model.sharded import POOL, sharded
from jblend.model.traced_hook import TracedHook, head_specs
from jblend.model.weights import Model
from jblend.ops.chunks import KV
from jblend.ops.quantizing import StoredKV, dequantize
from jblend.profiles import correction as learned_correction

Digest = Bool[Array | np.ndarray, "layers tokens"]
Correction = tuple[Float[Array, "tokens features"], Float[Array, "layers features 2 kv_heads head_dim"]]


class RowDetails(NamedTuple):
    """What transforms learn of each row, beside its id and its position."""

    chunk: Int[Array | np.ndarray, " tokens"]
    offset_in_chunk: Int[Array | np.ndarray, " tokens"]
    features: tuple[Float[Array | np.ndarray, "tokens features"] | None, ...]  # for each transform


@partial(jax.jit, donate_argnames="pool")
def place(
    model: Model, pool: Pool, batch: Batch, kv: KV, digest: Digest | None = None, correction: Correction | None = None
) -> Pool:
    """Write cached KV at the batch's positions, with the keys rotated to them. No layer of the model runs.

    Args:
        model: From `load`.
        pool: It is consumed.
        batch: Where the tokens go. It has as many rows as `kv`, padding included.
        kv: From `encode`.
        digest: [layers, tokens], true at the tokens that `probe` will see. By default it sees all.
        correction: The tokens' features, [tokens, n], and weights on them, [layers, n, 2, kv_heads, head_dim].
            Their product is added to the keys (before RoPE) and to the values.

    Returns:
        The new pool.
    """
    if kv.keys.shape[1] != len(batch.ids):
        raise JblendError(f"the KV has {kv.keys.shape[1]} rows and the batch has {len(batch.ids)}; pad both alike")
    blocks = [{"keys": kv.keys, "values": kv.values}]
    if correction is None:
        return place_blocks(model, pool, batch, blocks, kv.keys.dtype, digest, (), None)
    features, weights = correction
    unread = jnp.zeros_like(batch.ids)
    transforms = (TracedHook.of(learned_correction.Correction(weights)),)
    return place_blocks(
        model, pool, batch, blocks, kv.keys.dtype, digest, transforms, RowDetails(unread, unread, (features,))
    )


@sharded(returns=POOL, blocks=split_on_axis(2), transforms=head_specs, details=lambda *_: jax.P())
def place_blocks(
    model: Model,
    pool: Pool,
    batch: Batch,
    blocks: Sequence[StoredKV],
    dtype: DTypeLike,
    digest: Digest | None,
    transforms: Sequence[TracedHook],
    details: RowDetails | None,
) -> Pool:
    """Do what `place` does, for KV in blocks of tokens, as the cache keeps it.

    It is dequantized to `dtype`, and goes through the transforms. Only those need `details`.
    """
    slots = kv_slots(batch, pool)
    ropes = LayerRopes(model.config, jnp.asarray(batch.positions))
    # A GPU does all layers in one fused rotate-and-scatter. A CPU cannot fuse them, and one layer stays in its cache.
    layers_at_once = model.config.layers if model.unroll else 1

    def sum_over_heads(partial_sum: Array) -> Array:
        return model.parallel.all_reduce(partial_sum) / model.parallel.kv_head_copies

    def transform_layer(layer: Array, keys: Array, values: Array) -> tuple[Array, Array]:
        assert details is not None
        for transform, features in zip(transforms, details.features, strict=True):
            features = None if features is None else features.astype(dtype)
            by_row = batch.positions, details.chunk, details.offset_in_chunk, batch.ids, features
            place = Place(layer, *by_row, sum_over_heads)
            keys, values = run_transform(transform, keys, values, place)
        return keys, values

    def place_layers(index: Array, pool: Pool) -> Pool:
        def slice_layers(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, index * layers_at_once, layers_at_once, allow_negative_indices=False)

        kv_blocks = [dequantize(jax.tree.map(slice_layers, block), dtype) for block in blocks]
        keys = jnp.concatenate([kv.keys for kv in kv_blocks], 1)
        values = jnp.concatenate([kv.values for kv in kv_blocks], 1)
        layers = index * layers_at_once + jnp.arange(layers_at_once)
        if transforms:
            keys, values = jax.vmap(transform_layer)(layers, keys, values)
        return write_kv(pool, layers, slots, apply_rope(keys, ropes.of(layers)), values)

    pool = lax.fori_loop(0, model.config.layers // layers_at_once, place_layers, pool)
    return set_probe_mask(pool, slots, False if digest is None else ~jnp.asarray(digest))


def run_transform(transform: TracedHook, keys: Array, values: Array, place: Place) -> tuple[Array, Array]:
    """Call a transform's `apply` on one layer, check what it returns, and give that the dtype that it got."""
    edited = transform.hook.apply(keys, values, place)
    if not isinstance(edited, tuple | list) or [jnp.shape(array) for array in edited] != [keys.shape] * 2:
        raise JblendError(f"apply must return the keys and the values, each of the shape {keys.shape}")
    return edited[0].astype(keys.dtype), edited[1].astype(values.dtype)


@jax.jit
@sharded(returns=split_on_axis(2))
def read_unrotated(model: Model, pool: Pool, batch: Batch, layer: Array) -> Float[Array, "2 tokens kv_heads head_dim"]:
    """Return what the batch's slots hold at one layer, in float32: the keys with RoPE undone, and the values."""
    keys, values = read_kv(pool, layer[None], kv_slots(batch, pool))[:, 0].astype(jnp.float32)
    cos, sin = LayerRopes(model.config, jnp.asarray(batch.positions)).of(layer)
    scale = cos**2 + sin**2  # not 1 under YaRN and longrope, whose tables also scale
    return jnp.stack([apply_rope(keys, RopeTables(cos / scale, -sin / scale)), values])
