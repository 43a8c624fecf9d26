"""Run a prompt through the engine, then look at the KV that it left and at each head's attention."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jblend import ops
from jblend.engine.startup import Started
from jblend.messages.plan import mean_of_last
from jblend.messages.request import Request, Sampling
from jblend.model.batch import Batch, Run, pad_batch, tables
from jblend.model.forward import sight
from jblend.model.pool import Pool
from jblend.model.weights import Model
from jblend.profiles import Profile
from jblend.scheduler.results import unless_failed
from jblend.scheduler.sequence import Sequence
from jblend.selectors import Selector
from jblend.text.prompt import TokenIds, TokenPrompt
from pallas_kernels.attention import ignoring_triton_deprecation
from pallas_kernels.visibility import MASKED, visible

ANSWER = Sampling(12, stop='"')


class Observer:
    """`kv` and `attention` hold for the request that ran last."""

    def __init__(self, started: Started) -> None:
        self.processor, self._loop, self._runner = started.processors[0], started.loop, started.runner

    def request(
        self,
        prompt: TokenPrompt,
        selector: Selector,
        profile: Profile,
        answer: bool,
        forced: tuple[TokenIds | None, ...] = (),
    ) -> Request:
        return replace(self.processor, profile=profile, studies=True).request(
            prompt, ANSWER if answer else Sampling(1), selector, forced
        )

    def run(self, *requests: Request) -> list[Sequence]:
        return unless_failed(self._loop.finish(list(requests), self._loop.clock.now()))

    def kv(self, ended: Sequence) -> Float[np.ndarray, "layers 2 chunk_tokens kv_heads head_dim"]:
        return np.stack(list(self._runner.read(ended.last_pages, np.arange(*ended.span))))

    def attention(self, ended: Sequence, *counts: int) -> Float[np.ndarray, "counts layers heads chunk_tokens"]:
        """For each count, the mean over so many of the last rows that were computed."""
        runner, positions = self._runner, np.arange(ended.frontier - max(counts), ended.frontier)
        size, groups = -(-len(positions) // 32) * 32, runner.limits.groups
        width = groups << (len(ended.last_pages) // groups - 1).bit_length()
        batch = pad_batch([Run(ended.tokens[positions], positions, ended.last_pages, 0)], size, 1, width, 0)
        weights = np.pad(mean_of_last(len(positions), *counts), ((0, 0), (0, size - len(positions))))
        with ignoring_triton_deprecation():
            queries, runner.pool = ops.probe(runner.model, runner.pool, batch, range(runner.model.config.layers))
        return np.asarray(_by_head(runner.model, runner.pool, batch, queries, weights))[..., slice(*ended.span)]


@jax.jit
def _by_head(
    model: Model, pool: Pool, batch: Batch, queries: Array, weights: Array
) -> Float[Array, "counts layers heads context"]:
    """The kernels sum over heads. A short prompt can afford to keep them apart, a layer at a time."""
    pages = tables(batch, pool)[:, 0]
    rows, context = jnp.asarray(batch.positions)[:, None], jnp.arange(pages.shape[1] * pool.page_size)[None]

    def one_layer(layer: Array) -> Array:
        group, place = pool.home(layer)
        seen = visible(rows, context, sight(model, group))
        keys = pool.keys[place, :, pages[group]].swapaxes(0, 1).astype(jnp.float32)
        keys = keys.reshape(len(keys), -1, keys.shape[-1])
        mine = queries[layer].astype(jnp.float32).reshape(len(seen), len(keys), -1, keys.shape[-1])
        scores = jnp.einsum("tgrd,gkd->grtk", mine, keys) * keys.shape[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(seen[None, None], scores, MASKED))
        return jnp.einsum("ct,grtk->cgrk", weights, shares).reshape(len(weights), queries.shape[2], -1)

    return lax.map(one_layer, jnp.arange(len(queries))).swapaxes(0, 1)
