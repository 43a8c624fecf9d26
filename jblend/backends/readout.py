"""Read a sequence's KV and attention out of the pool, for inspection. This compiles, and waits for the device."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jblend import ops
from jblend.backends.jax_settings import default_numerics
from jblend.backends.runner import Runner
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import PageTable
from jblend.messages.request import Adapter
from jblend.model.batch import Batch, Run, pad_batch, page_tables_by_group
from jblend.model.forward import attention_window
from jblend.model.pool import Pool
from jblend.model.weights import Model
from jblend.ops.placing import read_unrotated
from pallas_kernels.attention import ignoring_triton_deprecation
from pallas_kernels.visibility import MASKED, visible

ROWS_PER_CALL = 32  # bounds the [heads, rows, context] scores of one layer


@default_numerics()
def read_kv(
    runner: Runner, pages: PageTable, positions: Int[np.ndarray, " tokens"]
) -> Float[np.ndarray, "layers 2 tokens kv_heads head_dim"]:
    """Return the keys (before RoPE) and the values at these positions, in float32."""
    model = runner.model
    bucket = 1 << len(positions).bit_length()  # a power of two, so that few sizes compile
    run = Run(np.zeros_like(positions), positions, pages, outputs=0)  # reading needs no ids
    batch = pad_batch([run], tokens=bucket, sequences=1, width=runner.table_width, outputs=0)
    layers = []
    for layer in range(model.config.layers):
        kv = np.asarray(read_unrotated(model, runner.pool, batch, np.int32(layer)))
        layers.append(kv[:, : len(positions), :: model.parallel.kv_head_copies])
    return np.stack(layers)


@default_numerics()
def attention_by_head(
    runner: Runner,
    pages: PageTable,
    ids: Int[np.ndarray, " tokens"],
    positions: Int[np.ndarray, " tokens"],
    weights: Float[np.ndarray, "sums tokens"],
    adapter: Adapter | None,
) -> Float[np.ndarray, "sums layers heads context"]:
    """Return weighted sums of these tokens' attention, with the heads kept apart.

    The tokens go through the model again and overwrite their own slots, so nobody else may hold those pages.
    """
    adapter_slots = runner.bank.ensure_loaded([adapter])
    model = runner.model
    config = model.config
    groups = runner.limits.num_layer_groups
    columns = 1 << (len(pages) // groups - 1).bit_length()  # of the page table, up to a power of two

    # These rows are to see the whole blend, where a selector's probe may have seen only digests.
    padded_pages = np.resize(pages, groups * columns)
    runner.pool = replace(runner.pool, probe_mask=runner.pool.probe_mask.at[:, padded_pages].set(0))

    total = np.zeros((len(weights), config.layers, config.heads, columns * runner.limits.page_size), np.float32)
    for start in range(0, len(ids), ROWS_PER_CALL):
        rows = slice(start, start + ROWS_PER_CALL)
        run = Run(ids[rows], positions[rows], pages, outputs=0)
        batch = pad_batch([run], ROWS_PER_CALL, sequences=1, width=groups * columns, outputs=0, adapters=adapter_slots)
        row_weights = np.pad(weights[:, rows], ((0, 0), (0, ROWS_PER_CALL - len(run.ids))))
        with ignoring_triton_deprecation(), uninterrupted():  # the call consumes the old pool
            queries, runner.pool = ops.probe(model, runner.pool, batch, range(config.layers))
        total += np.asarray(_dense_attention(model, runner.pool, batch, queries, row_weights))
    return total


@jax.jit
def _dense_attention(
    model: Model,
    pool: Pool,
    batch: Batch,
    queries: Float[Array, "layers tokens heads head_dim"],
    weights: Float[Array, "sums tokens"],
) -> Float[Array, "sums layers heads context"]:
    """Compute the softmax without a kernel, a layer at a time, since the kernels sum over heads."""
    pages = page_tables_by_group(batch, pool)[:, 0]
    query_positions = jnp.asarray(batch.positions)[:, None]
    key_positions = jnp.arange(pages.shape[1] * pool.page_size)[None]
    layers, tokens, heads, head_dim = queries.shape
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)  # a GPU would round float32 to 10 bits

    def one_layer(layer: Array) -> Array:
        group, index_in_group = pool.locate_layers(layer)
        mask = visible(query_positions, key_positions, attention_window(model, group))
        keys = pool.keys[index_in_group, :, pages[group]].swapaxes(0, 1).astype(jnp.float32)
        keys = keys.reshape(len(keys), -1, head_dim)
        grouped_queries = queries[layer].astype(jnp.float32).reshape(tokens, len(keys), -1, head_dim)
        # t: tokens, g: KV heads, r: the query heads of one, d: head_dim, k: keys, c: sums
        scores = einsum("tgrd,gkd->grtk", grouped_queries, keys) * head_dim**-0.5
        probabilities = jax.nn.softmax(jnp.where(mask[None, None], scores, MASKED))
        return einsum("ct,grtk->cgrk", weights, probabilities).reshape(len(weights), heads, -1)

    return lax.map(one_layer, jnp.arange(layers)).swapaxes(0, 1)
