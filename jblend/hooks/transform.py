"""The transform: an edit of cached KV, given its place in the prompt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.hooks.contents import Hook
from jblend.text.prompt import TokenPrompt


class Place(NamedTuple):
    """Where the KV that `Transform.apply` gets will stand. Its arrays are traced, and have a row a token.

    Attributes:
        layer: The layer's number, from 0, as a scalar.
        positions: Each token's position in the whole prompt.
        chunk: The index of its chunk.
        offset_in_chunk: Its position in that chunk, from 0.
        token_ids: Its id.
        features: Its row of what `Transform.features` returned, in the model's dtype, or None.
        sum_over_heads: A function, for a transform that mixes KV heads. It takes a sum over the heads that `apply`
            got, and returns that over all the model's. On one device it changes nothing.
    """

    layer: Any
    positions: Any
    chunk: Any
    offset_in_chunk: Any
    token_ids: Any
    features: Any
    sum_over_heads: Callable[[Any], Any] = lambda partial_sum: partial_sum


class Transform(Hook):
    """The base of all transforms. A transform edits cached KV on its way into a prompt, and leaves the cache alone.

    The probe sees the edited KV. A token that is then recomputed loses the edit.

    Example:
        @dataclass(frozen=True)
        class ScaleKeys(Transform):
            factor: float = 0.9

            def apply(self, keys, values, place):
                return keys * self.factor, values
    """

    def apply(self, keys: Any, values: Any, place: Place) -> tuple[Any, Any]:
        """Return one layer's new keys and values. It runs under `jit`, inside the executable that places them.

        A call gets a fixed number of rows: parts of several chunks, and padding. So treat each row by itself.
        With `tensor_parallel` it gets one device's KV heads, and a field whose last two axes are
        [kv_heads, head_dim] is split in the same way.

        Args:
            keys: [tokens, kv_heads, head_dim], before RoPE.
            values: In the same shape.
            place: The layer, and where each token stands.
        """
        raise NotImplementedError

    def attention_exponent(self) -> float:
        """Return the power that the softmax's sum over all reused keys is raised to. By default it is 1.

        Below 1 it takes attention from the documents as a whole, which no edit of single keys can do.
        Any other value than 1 takes four passes of attention, and a selector that needs no probe and no drift.
        """
        return 1.0

    def features(
        self, prompt: TokenPrompt, detokenize: Callable[[Sequence[int]], str]
    ) -> Float[np.ndarray, "chunk_tokens features"] | None:
        """Return numbers for each chunk token, for `place.features`. It runs on the host, once a request.

        By default there are none. `detokenize` gives the text of token ids.
        """
        return None
