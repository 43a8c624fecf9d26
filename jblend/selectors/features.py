"""The features of a chunk token, which follow from the prompt alone. A profile's learned arrays are weights on them.

Their values and their order are part of the profile's format: to change one, raise its version.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.text.prompt import TokenPrompt

FEATURE_COUNT = 18
PLACE_COUNT = 2  # see `place_weights`
START_KNOTS = (24, 100, 300, 900)  # positions in the prompt at which a chunk may start
DECAY_LENGTHS = (2, 12, 64)  # so many tokens into its chunk, a decay has fallen to 1/e
MIN_DECAY_EXPONENT = -30
RARITY_LOG_RANGE = 5  # ids in the first e**-5 of the vocabulary have a rarity of 0


def features(
    prompt: TokenPrompt, continues: Sequence[bool], vocabulary: int, joins: Sequence[bool] | None = None
) -> Float[np.ndarray, "chunk_tokens features"]:
    """Compute each chunk token's features. `continues` says for each chunk whether the one before ends in mid-line.

    `joins` says for each whether its KV was encoded behind the one before. The two then count as one chunk.
    """
    starts, stops = np.array(prompt.chunk_spans).T
    lengths = stops - starts
    ids = np.array(prompt.ids)[prompt.chunk_positions]
    first_of_joined = np.maximum.accumulate(np.where(joins or False, 0, np.arange(len(starts))))
    chunk_of_token = np.repeat(first_of_joined, lengths)
    chunk_start = (lengths.cumsum() - lengths)[chunk_of_token]  # as an index into `ids`
    mid_line = np.array(continues)[chunk_of_token]

    # Where the token's chunk starts in the prompt, as weights on the two nearest knots, linear in the logarithm.
    knot_weights = [np.interp(np.log1p(starts), np.log1p(START_KNOTS), one_hot) for one_hot in np.eye(len(START_KNOTS))]
    near_24, near_100, near_300, near_900 = np.array(knot_weights)[:, chunk_of_token]
    later = 1 - near_24

    # How near the token is to its chunk's start: exp(-offset / length).
    offset_in_chunk = np.arange(len(ids)) - chunk_start
    exponents = np.outer(-1 / np.array(DECAY_LENGTHS), offset_in_chunk)
    decay_2, decay_12, decay_64 = np.exp(exponents.clip(MIN_DECAY_EXPONENT))

    # From 0 to 1. A vocabulary that was built by merging lists its common tokens first.
    rarity = (1 + np.log((ids + 1) / vocabulary) / RARITY_LOG_RANGE).clip(0)
    bigrams = ids * vocabulary + np.roll(ids, 1)  # each token with the one before it, as one number

    columns = [
        near_24,  # 0: the chunk starts by position 24, so it opens the prompt; falls to 0 at 100
        near_100,  # 1: it starts near position 100
        near_300,  # 2: it starts near position 300
        near_900,  # 3: it starts near position 900, or later. These four sum to 1.
        decay_2 * near_24,  # 4: among the first 2 or so tokens of a chunk that opens the prompt
        decay_12 * near_24,  # 5: among its first 12 or so
        decay_64 * near_24,  # 6: among its first 64 or so
        decay_2 * later,  # 7: among the first 2 or so tokens of a later chunk
        decay_12 * later,  # 8: among its first 12 or so
        decay_64 * later,  # 9: among its first 64 or so
        decay_2 * mid_line,  # 10: among the first 2 or so tokens of a chunk that continues a line
        decay_12 * mid_line,  # 11: among its first 12 or so
        decay_64 * mid_line,  # 12: among its first 64 or so
        mid_line,  # 13: anywhere in a chunk that continues a line
        rarity * near_24,  # 14: a rare token in a chunk that opens the prompt
        rarity * later,  # 15: a rare token in a later chunk
        rarity * _seen_only_in_earlier_chunks(ids, chunk_start),  # 16: a rare token that an earlier chunk has
        rarity * _seen_only_in_earlier_chunks(bigrams, chunk_start),  # 17: the same, with the token before it too
    ]
    return np.stack(columns, axis=1, dtype=np.float32)


def place_weights(features: Any) -> tuple[Any, Any]:
    """Return how far each token's chunk opens the prompt, and how far it is a later one. The two sum to 1."""
    return features[:, 0], features[:, 1] + features[:, 2] + features[:, 3]


def _seen_only_in_earlier_chunks(
    items: Int[np.ndarray, " chunk_tokens"], chunk_start: Int[np.ndarray, " chunk_tokens"]
) -> Bool[np.ndarray, " chunk_tokens"]:
    """Say whether each item is new to its chunk but stands in an earlier one, which its cached KV cannot know."""
    count = len(items)
    # Sort by item and then by index, so that each occurrence follows the previous one of the same item.
    sorted_items, indices = np.divmod(np.sort(items * count + np.arange(count)), count)
    is_repeat = sorted_items[1:] == sorted_items[:-1]
    seen = np.zeros(count, bool)
    seen[indices[1:]] = is_repeat & (indices[:-1] < chunk_start[indices[1:]])
    return seen
