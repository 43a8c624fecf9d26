"""The default's transform: the correction that `jblend calibrate` learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jblend.hooks import Place, Transform
from jblend.selectors.features import features
from jblend.text.prompt import TokenPrompt


@dataclass(frozen=True, eq=False)
class Correction(Transform):
    """Add to each token's keys and values a weighted sum of its features."""

    weights: Any  # [layers, features, 2, kv_heads, head_dim]
    vocabulary: int = 0  # the model's, which the features need

    def features(
        self, prompt: TokenPrompt, detokenize: Callable[[Sequence[int]], str]
    ) -> Float[np.ndarray, "chunk_tokens features"]:
        return prompt_features(prompt, detokenize, self.vocabulary)

    def apply(self, keys: Any, values: Any, place: Place) -> tuple[Any, Any]:
        weights = self.weights[place.layer].astype(keys.dtype)

        def corrected(kv: Any, weights: Any) -> Any:
            # One flat product takes a CPU two thirds of an einsum's time.
            return kv + place.features.dot(weights.reshape(len(weights), -1), precision="highest").reshape(kv.shape)

        return corrected(keys, weights[:, 0]), corrected(values, weights[:, 1])


def prompt_features(
    prompt: TokenPrompt, detokenize: Callable[[Sequence[int]], str], vocabulary: int
) -> Float[np.ndarray, "chunk_tokens features"]:
    """Compute the features of each chunk token, which a profile's correction and staleness are weights on."""
    starts_mid_line = []
    chunk_stops = {stop for start, stop in prompt.chunk_spans if start < stop}
    for start, _ in prompt.chunk_spans:
        follows_a_chunk = start in chunk_stops
        starts_mid_line.append(follows_a_chunk and not detokenize([prompt.ids[start - 1]]).endswith("\n"))
    return features(prompt, starts_mid_line, vocabulary)
