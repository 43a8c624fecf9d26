"""The default's transform: the correction that `jblend calibrate` learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jblend.hooks import Place, Transform
from jblend.selectors.features import features, place_weights
from jblend.text.prompt import TokenIds, TokenPrompt

MAX_MAP_RANK = 16  # that calibration gives a `KVMap`; each placement pays for it, and more gains little
# A chunk goes on from the one before it in the prompt if it was encoded behind that one's last tokens.
COMPARED_TOKENS = 8
MAX_SEAM_TOKENS = 16  # between the two: a label, or the ragged edges of text that was found


@dataclass(frozen=True, eq=False)
class Correction(Transform):
    """Add to each token's keys and values a weighted sum of its features, and what any `KVMap` predicts."""

    weights: Any  # [layers, features, 2, kv_heads, head_dim]
    vocabulary: int = 0  # the model's, which the features need
    down: Any = None  # the arrays of a `KVMap`
    up: Any = None

    def features(
        self, prompt: TokenPrompt, detokenize: Callable[[Sequence[int]], str]
    ) -> Float[np.ndarray, "chunk_tokens features"]:
        return prompt_features(prompt, detokenize, self.vocabulary)

    def apply(self, keys: Any, values: Any, place: Place) -> tuple[Any, Any]:
        xp = keys.__array_namespace__()  # jax.numpy, which this package does not import
        inputs = place.features
        weights = self.weights[place.layer]
        if self.down is not None:
            inputs = xp.concat([inputs, self._map_down(keys, values, place)], axis=1)
            up = self.up[place.layer]
            weights = xp.concat([weights, up.reshape(-1, *up.shape[2:])])
        weights = weights.astype(keys.dtype)

        def corrected(kv: Any, weights: Any) -> Any:
            # One flat product takes a CPU two thirds of an einsum's time.
            return kv + inputs.dot(weights.reshape(len(weights), -1), precision="highest").reshape(kv.shape)

        return corrected(keys, weights[:, 0]), corrected(values, weights[:, 1])

    def _map_down(self, keys: Any, values: Any, place: Place) -> Any:
        """Return [tokens, places * rank]: the KV through each place's `down`, times that place's weight."""
        xp = keys.__array_namespace__()
        down = self.down[place.layer].astype(keys.dtype)
        places, rank = down.shape[:2]

        def projected(kv: Any, down: Any) -> Any:
            return kv.reshape(len(kv), -1).dot(down.reshape(places * rank, -1).T, precision="highest")

        low_rank = place.sum_over_heads(projected(keys, down[:, :, 0]) + projected(values, down[:, :, 1]))
        return low_rank * xp.stack(place_weights(place.features), axis=1).repeat(rank, 1)


def prompt_features(
    prompt: TokenPrompt, detokenize: Callable[[Sequence[int]], str], vocabulary: int
) -> Float[np.ndarray, "chunk_tokens features"]:
    """Compute the features of each chunk token, which a profile's correction and staleness are weights on."""
    starts_mid_line = []
    joins = []
    previous_stop = -1  # of the last chunk that has tokens
    ending: TokenIds = ()  # of that chunk
    for (start, stop), source in zip(prompt.chunk_spans, prompt.chunk_sources, strict=True):
        encoded_behind = source.context + source.ids[: source.offset]  # beside the preamble
        is_cut_off = start == previous_stop and not encoded_behind
        starts_mid_line.append(is_cut_off and not detokenize([prompt.ids[start - 1]]).endswith("\n"))
        is_near = bool(ending) and start - previous_stop <= MAX_SEAM_TOKENS
        joins.append(is_near and _ends_with_nearly(encoded_behind, ending))
        if start < stop:
            previous_stop = stop
            ending = prompt.ids[max(stop - COMPARED_TOKENS, start) : stop]
    return features(prompt, starts_mid_line, vocabulary, joins)


def _ends_with_nearly(ids: TokenIds, ending: TokenIds) -> bool:
    """Say whether `ending` stands in `ids`, at most a seam before their end."""
    stops = range(max(len(ids) - MAX_SEAM_TOKENS, len(ending)), len(ids) + 1)
    return any(ids[stop - len(ending) : stop] == ending for stop in stops)
