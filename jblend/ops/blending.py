"""Prefill and blend in one call each, with no pool and no pages, under `jit`, `vmap` and `grad`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jblend import errors
from jblend.errors import JblendError
from jblend.model.dense import dense_forward
from jblend.model.layer import embed_tokens
from jblend.model.rope import LayerRopes, apply_rope
from jblend.model.weights import LowRank, Model
from jblend.ops.chunks import KV

Ids = Int[Array | np.ndarray, " tokens"]
# By projection, such as "q_proj": LoRA's A, [layers, rank, inputs], and its scaled B, [layers, outputs, rank].
Lora = Mapping[str, tuple[Array, Array]]


@jax.jit
def embed(model: Model, ids: Ids) -> Float[Array, "tokens hidden"]:
    """Look up the input embeddings of tokens.

    An id outside the vocabulary gives NaN, since a traced value cannot raise.

    Args:
        model: From `load`, on one device.
        ids: The token ids.

    Returns:
        The embeddings, [tokens, hidden], in the model's dtype and times any multiplier that its family has.
        `prefill` takes them in place of ids.

    Example:
        embeddings = jnp.concatenate([soft_tokens, ops.embed(model, chunk_ids)])
        _, kv = ops.prefill(model, None, embeddings=embeddings)
    """
    ids = _checked_ints("ids", ids)
    is_token = (ids >= 0) & (ids < model.config.vocabulary)
    return jnp.where(is_token[:, None], embed_tokens(model, ids), jnp.nan)


@jax.jit
def prefill(
    model: Model,
    ids: Ids | None,
    past: KV | None = None,
    embeddings: Float[Array, "tokens hidden"] | None = None,
    adapter: Lora | None = None,
) -> tuple[Float[Array, "tokens hidden"], KV]:
    """Run tokens through the model, behind any KV that stands before them.

    An id outside the vocabulary gives NaN, since a traced value cannot raise.

    Args:
        model: From `load`, on one device.
        ids: The token ids. With `embeddings` they are not read, and may be None.
        past: The KV of the tokens before these, from position 0.
        embeddings: The input embeddings, in place of those of `ids`. Soft tokens come in here.
        adapter: LoRA matrices by projection, such as `{"q_proj": (a, b)}`. `a` is [layers, rank, inputs], and `b` is
            [layers, outputs, rank] with any scale multiplied in. All have one rank.

    Returns:
        The tokens' final hidden states, which `logits` takes, and their KV, without that of `past`.

    Example:
        _, preamble_kv = ops.prefill(model, preamble_ids)
        _, chunk_kv = ops.prefill(model, chunk_ids, past=preamble_kv)
    """
    if embeddings is None:
        embeddings = embed(model, _checked_ints("ids", ids))
    if embeddings.ndim != 2 or embeddings.shape[1] != model.config.hidden or not len(embeddings):
        raise errors.invalid_value("the shape of embeddings", f"(tokens, {model.config.hidden})", embeddings.shape)
    start = 0 if past is None else past.keys.shape[1]
    stop = start + len(embeddings)
    hidden, kv = _run(model, embeddings.astype(model.dtype), jnp.arange(start, stop), past, stop, adapter)
    return hidden, KV(kv.keys[:, start:], kv.values[:, start:])


@jax.jit
def blend(
    model: Model, ids: Ids, kv: KV, positions: Int[Array | np.ndarray, " rows"], adapter: Lora | None = None
) -> tuple[Float[Array, "rows hidden"], KV]:
    """Recompute some positions of a prompt over its cached KV.

    A position outside the prompt gives NaN, as does attending to a token that has no KV and is not recomputed.

    Args:
        model: From `load`, on one device.
        ids: The whole prompt's token ids.
        kv: The KV of its first tokens, or of all: the prefix's and the chunks', joined along the tokens' axis.
        positions: Those to compute, each once and in any order: the selected ones, and all that `kv` does not reach,
            as the question.
        adapter: As in `prefill`.

    Returns:
        The final hidden states at `positions`, and the blended KV of the whole prompt.

    Example:
        hidden, blended = ops.blend(model, ids, kv, np.concatenate([selected, question_positions]))
        next_token = ops.logits(model, hidden[-1:]).argmax()
    """
    ids = _checked_ints("ids", ids)
    positions = _checked_ints("positions", positions)
    order = jnp.argsort(positions)
    ascending = positions[order]
    is_inside = (ascending >= 0) & (ascending < len(ids))
    embeddings = embed(model, jnp.where(is_inside, ids[ascending], -1))
    hidden, blended = _run(model, embeddings, ascending, kv, len(ids), adapter)
    return hidden[jnp.argsort(order)], blended


def to_transformers(model: Model, kv: KV) -> Any:
    """Make a cache that transformers can go on from. This needs torch.

    Args:
        model: The one that `kv` is of.
        kv: From position 0. To generate, leave out the prompt's last token, which transformers computes itself.

    Returns:
        A `DynamicCache` for a batch of one, on the CPU and in the model's dtype, with the keys rotated.
        Pass it as `cache=`, or as `past_key_values=` if the model's `forward` has that name: transformers 5.17
        ignores `cache=` without a word.
    """
    try:
        import torch
    except ImportError:
        raise JblendError("a cache for transformers needs torch, which is not installed") from None
    from transformers import DynamicCache

    def as_tensor(array: Array) -> Any:
        return torch.tensor(np.asarray(array, np.float32)).to(getattr(torch, model.dtype.name)).transpose(0, 1)[None]

    ropes = LayerRopes(model.config, jnp.arange(kv.keys.shape[1]))
    keys = apply_rope(jnp.asarray(kv.keys), ropes.of(jnp.arange(model.config.layers)))
    cache = DynamicCache()
    for layer in range(model.config.layers):
        cache.update(as_tensor(keys[layer]), as_tensor(kv.values[layer]), layer)
    return cache


def _run(
    model: Model, embeddings: Array, positions: Array, kv: KV | None, tokens: int, adapter: Lora | None
) -> tuple[Array, KV]:
    """Extend the KV to so many tokens, and compute the rows at `positions` over it."""
    config = model.config
    if model.parallel.mesh is not None:
        raise JblendError("prefill and blend run on one device; load the model without tensor_parallel")
    if tokens > config.context:
        raise JblendError(f"there are {tokens:,} tokens, over the model's context of {config.context:,}")
    known = 0 if kv is None else kv.keys.shape[1]
    shape = (config.layers, known, config.kv_heads, config.head_dim)
    kv = kv or KV(jnp.zeros(shape), jnp.zeros(shape))
    if kv.keys.shape != shape or kv.values.shape != shape or known > tokens:
        expected = f"({config.layers}, at most {tokens}, {config.kv_heads}, {config.head_dim})"
        raise errors.invalid_value(
            "the shape of the keys and of the values", expected, (kv.keys.shape, kv.values.shape)
        )
    missing = ((0, 0), (0, tokens - known), (0, 0), (0, 0))
    keys = jnp.pad(kv.keys.astype(model.dtype), missing, constant_values=jnp.nan)
    values = jnp.pad(kv.values.astype(model.dtype), missing)
    banks = _as_banks(model, adapter) if adapter else None
    hidden, keys, values = dense_forward(model, embeddings, positions, keys, values, banks)
    return hidden, KV(keys, values)


def _checked_ints(name: str, numbers: Any) -> Array:
    array = jnp.asarray(() if numbers is None else numbers)
    if array.ndim != 1 or not len(array) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise JblendError(f"{name} must be one or more whole numbers in a row, not {array.dtype}{list(array.shape)}")
    return array


def _as_banks(model: Model, adapter: Lora) -> list[dict[str, LowRank]]:
    """Lay an adapter out as each layer's bank of one slot, with only the fused projections that it changes.

    The parts of those that it leaves alone get zeros.
    """
    config = model.config
    projections = {
        fused: {name.partition(".")[2]: shape for name, shape in parts.items()}
        for fused, parts in config.projections.items()
    }
    errors.require_known("projection", adapter, (name for parts in projections.values() for name in parts))
    first_a, _ = next(iter(adapter.values()))
    rank = first_a.shape[-2]

    def matrices(name: str, outputs: int, inputs: int) -> tuple[Array, Array]:
        shapes = ((config.layers, rank, inputs), (config.layers, outputs, rank))
        a, b = adapter[name] if name in adapter else map(jnp.zeros, shapes)
        if (a.shape, b.shape) != shapes:
            raise errors.invalid_value(f"the shapes of the adapter's {name}", str(shapes), (a.shape, b.shape))
        return a.astype(model.dtype), b.astype(model.dtype)

    banks: list[dict[str, LowRank]] = [{} for _ in range(config.layers)]
    for fused, parts in projections.items():
        if adapter.keys().isdisjoint(parts):
            continue
        a_by_part, b_by_part = zip(*(matrices(name, *shape) for name, shape in parts.items()), strict=True)
        down = jnp.stack(a_by_part, 1)[:, :, None]
        for layer, bank in enumerate(banks):
            bank[fused] = LowRank(down[layer], tuple(b[layer, :, None] for b in b_by_part))
    return banks
