"""What can be said of a chunk token from the prompt's ids alone. A profile's learned numbers are weights on these.

They are part of the profile's format: to change one, raise its version.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.text.prompt import TokenPrompt

STARTS = (24, 100, 300, 900)  # tokens before the chunk; a start between two is a mix of both
FADES = (2, 12, 64)  # in so many tokens from the chunk's start, a trait falls to 1/e
FEATURE_COUNT = len(STARTS) + 3 * len(FADES) + 1 + 4


def features(
    prompt: TokenPrompt, continues: Sequence[bool], vocabulary: int
) -> Float[np.ndarray, "chunk_tokens features"]:
    """`continues` says for each chunk whether the one before it stops short of a line's end."""
    starts, stops = np.array(prompt.chunk_spans).T
    ids = np.array(prompt.ids[starts[0] : stops[-1]])
    each = lambda values: np.repeat(values, stops - starts, -1)
    start, joined = each(starts - starts[0]), each(np.array(continues))
    depth = each([np.interp(np.log1p(starts), np.log1p(STARTS), one) for one in np.eye(len(STARTS))])
    early = np.exp(np.outer(-1 / np.array(FADES), np.arange(len(ids)) - start).clip(-30))
    # A vocabulary that was built by merging lists its common tokens first.
    rare = (1 + np.log((ids + 1) / vocabulary) / 5).clip(0)
    word, pair = _last_seen_before(ids, start), _last_seen_before(ids * vocabulary + np.roll(ids, 1), start)
    first = depth[0]
    columns = [*depth, *(early * first), *(early * (1 - first)), *(early * joined), joined]
    return np.stack([*columns, rare * first, rare * (1 - first), rare * word, rare * pair], 1, dtype=np.float32)


def _last_seen_before(
    items: Int[np.ndarray, " chunk_tokens"], start: Int[np.ndarray, " chunk_tokens"]
) -> Bool[np.ndarray, " chunk_tokens"]:
    """Whether an item is new to its chunk but stands in an earlier one, which its cached KV cannot know."""
    item, index = np.divmod(np.sort(items * len(items) + np.arange(len(items))), len(items))
    found = np.zeros(len(items), bool)
    found[index[1:]] = (item[1:] == item[:-1]) & (index[:-1] < start[index[1:]])
    return found
