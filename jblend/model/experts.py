"""The MLP of a mixture of experts: a router picks a few experts for each row, and the kernels run only those."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jblend.config.model import Experts
from jblend.model.products import matmul
from jblend.model.weights import Layer
from pallas_kernels.attention import Kernels
from pallas_kernels.experts import Routing


def router_logits(kernels: Kernels, layer: Layer, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens experts"]:
    """Score the experts in float32, since rounding to 16 bits would make ties between them."""
    return matmul(kernels, x, layer.router, jnp.float32)


def route(
    experts: Experts, logits: Float[Array, "tokens experts"], is_padding: Bool[Array, " tokens"] | None
) -> Routing:
    """Send each row to its best experts, weighted by a softmax. Padding goes to none, and so costs nothing."""
    best_logits, chosen = lax.top_k(logits, experts.active)
    if experts.renormalize:
        shares = jax.nn.softmax(best_logits)
    else:
        shares = jnp.exp(best_logits - jax.nn.logsumexp(logits, 1, keepdims=True))
    if is_padding is not None:
        chosen = jnp.where(is_padding[:, None], -1, chosen)
    return Routing(chosen, shares)


@partial(jax.jit, static_argnames="kernels", inline=True)  # traced once for all layers
def mix_experts(
    kernels: Kernels, layer: Layer, x: Float[Array, "tokens hidden"], chosen: Array, shares: Array
) -> Float[Array, "tokens hidden"]:
    """Return the weighted sum of the chosen experts' outputs. Each device has a slice of every expert."""
    return kernels.mix_experts(x, Routing(chosen, shares), layer.gate_up.weight, layer.down.weight).astype(x.dtype)
