"""Fit the default's correction in closed form: cached KV's error, from a token's features and from the KV itself."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.config.model import ModelConfig
from jblend.profiles import KVMap
from jblend.profiles.correction import MAX_MAP_RANK
from jblend.selectors.features import FEATURE_COUNT, PLACE_COUNT, place_weights

# Both are in tokens: what few tokens have shown corrects little.
FEATURE_RIDGE = 2.0
MAP_RIDGE = 600.0
# The map has a rank for so many numbers of a token's KV in one layer.
# More gains little, and each placement pays for it.
NUMBERS_PER_RANK = 96
MIN_MAP_RANK = 4

ChunkKV = Float[np.ndarray, "layers 2 chunk_tokens kv_heads head_dim"]
FeatureWeights = Float[np.ndarray, "layers features 2 kv_heads head_dim"]


class CorrectionFit(NamedTuple):
    """Two corrections: one by the features alone, and one whose weights on them go with a map."""

    features_alone: FeatureWeights
    beside_the_map: FeatureWeights
    kv_map: KVMap


class ErrorStatistics:
    """The normal equations from a token's features and cached KV to its error, for each layer and each place.

    They are in host memory, and do not grow with the text: 2.2 GB for 32 layers with 8 KV heads of 128.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._kv_shape = (2, config.kv_heads, config.head_dim)
        self._width = width = int(np.prod(self._kv_shape))
        inputs = FEATURE_COUNT + width
        self._gram = np.zeros((config.layers, PLACE_COUNT, inputs, inputs), np.float32)  # X'X, weighted by the place
        self._moments = np.zeros((config.layers, PLACE_COUNT, inputs, width), np.float32)  # X'Y
        # The KV is centred and scaled as the first context's is, since float32 could not hold the sums otherwise.
        self._means = self._scales = np.zeros((0, width), np.float32)

    def add(self, features: Float[np.ndarray, "chunk_tokens features"], cached: ChunkKV, true: ChunkKV) -> None:
        """Count one context's tokens."""
        if not len(self._means):
            self._means = cached.mean(2).reshape(len(cached), -1)
            by_head = np.sqrt(cached.var(2).mean(-1) + 1e-6)
            self._scales = by_head.repeat(self._kv_shape[-1], -1).reshape(len(cached), -1)
        for layer, (mean, scale) in enumerate(zip(self._means, self._scales, strict=True)):
            inputs = np.hstack([features, (_by_token(cached[layer]) - mean) / scale])
            errors = _by_token(true[layer] - cached[layer]) / scale
            for place, weights in enumerate(place_weights(features)):
                rows = weights > 0
                roots = np.sqrt(weights[rows, None])
                weighted = inputs[rows] * roots
                self._gram[layer, place] += weighted.T @ weighted
                self._moments[layer, place] += weighted.T @ (errors[rows] * roots)

    def solve(self) -> CorrectionFit:
        """Fit every layer. The arrays are in float16, as a profile keeps them."""
        by_layer = [self._solve_layer(layer) for layer in range(len(self._gram))]
        features_alone, beside_the_map, down, up = (
            np.stack(arrays).reshape(len(arrays), *arrays[0].shape[:-1], *self._kv_shape).astype(np.float16, order="C")
            for arrays in zip(*by_layer, strict=True)
        )
        return CorrectionFit(features_alone, beside_the_map, KVMap(down, up))

    def _solve_layer(self, layer: int) -> tuple[np.ndarray, ...]:
        """Return both weights on the features, and the map's `down` and `up`, for KV in the model's own units."""
        gram = self._gram[layer].astype(np.float64)
        moments = self._moments[layer].astype(np.float64)
        mean, scale = self._means[layer], self._scales[layer]
        rank = min(max(self._width // NUMBERS_PER_RANK, MIN_MAP_RANK), MAX_MAP_RANK)
        down, up = map(np.stack, zip(*map(_low_rank_map, gram, moments, [rank] * PLACE_COUNT), strict=True))

        # The places' weights sum to 1, so their sums are those of all tokens. The features fit what the map leaves.
        feature_gram = gram[:, :FEATURE_COUNT, :FEATURE_COUNT].sum(0) + FEATURE_RIDGE * np.eye(FEATURE_COUNT)
        feature_moments = moments[:, :FEATURE_COUNT].sum(0)
        mapped_moments = (gram[:, :FEATURE_COUNT, FEATURE_COUNT:] @ down.swapaxes(1, 2) @ up).sum(0)
        features_alone = np.linalg.solve(feature_gram, feature_moments)
        beside_the_map = np.linalg.solve(feature_gram, feature_moments - mapped_moments)

        # The map was fitted to centred KV. A place's weight is a sum of features, so those can take the mean off.
        down /= scale
        mapped_means = np.einsum("pr,prw->pw", down @ mean, up)
        beside_the_map -= np.stack(place_weights(np.eye(FEATURE_COUNT)), 1) @ mapped_means
        return features_alone * scale, beside_the_map * scale, down, up * scale


def _low_rank_map(gram: np.ndarray, moments: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `down` and `up`, each [rank, width], by reduced-rank ridge regression of what the features leave."""
    features, kv = slice(FEATURE_COUNT), slice(FEATURE_COUNT, None)
    kv_from_features = np.linalg.solve(
        gram[features, features] + FEATURE_RIDGE * np.eye(FEATURE_COUNT), gram[features, kv]
    )
    kv_gram = gram[kv, kv] - gram[kv, features] @ kv_from_features
    kv_moments = moments[kv] - kv_from_features.T @ moments[features]
    full_rank = np.linalg.solve(kv_gram + MAP_RIDGE * np.eye(len(kv_gram)), kv_moments)
    # The directions in which the predictions vary most are those that take off the most error.
    directions = np.linalg.eigh(full_rank.T @ kv_gram @ full_rank).eigenvectors[:, ::-1][:, :rank]
    return (full_rank @ directions).T, directions.T


def _by_token(kv: Float[np.ndarray, "2 tokens kv_heads head_dim"]) -> Float[np.ndarray, "tokens width"]:
    return kv.swapaxes(0, 1).reshape(kv.shape[1], -1)
