"""A sequence's chunks on their way into its pages, and the selection of their tokens to recompute."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.messages.plan import join_attention, read_only
from jblend.messages.request import Chunk, Request
from jblend.store.memory import CacheEntry, ChunkCache


class BlendState:
    """How far a blend has come. A preemption keeps the selection, and the chunks are then placed again.

    An outline is a chunk's KV with zeros wherever a probe does not look. The store gives one sooner than the whole.
    """

    __slots__ = (
        "_request", "drift", "keeps_cached", "loaded", "num_encoded_tokens", "num_placed", "num_placed_for_selection",
        "num_probed_rows", "pinned", "probed_attention", "scores", "selected", "start", "stop",
    )  # fmt: skip

    def __init__(self, request: Request) -> None:
        self._request = request
        self.start = len(request.prompt.prefix)  # the chunk tokens are at positions start to stop
        self.stop = len(request.prompt.ids) - len(request.prompt.question)
        self.selected: Int[np.ndarray, " selected"] | None = None  # positions; None until the selection is made
        self.scores = np.zeros(self.stop - self.start)
        self.keeps_cached: Bool[np.ndarray, "layers context"] | None = None  # see `Compute`
        self.num_encoded_tokens = 0
        self.pinned: dict[bytes, None] = {}  # the keys that it has pinned in the chunk cache, in order
        self.loaded: dict[bytes, CacheEntry | None] = {}  # from the lower tiers, and not pinned yet; None is a miss
        self.clear_placements()

    def clear_placements(self) -> None:
        self.num_placed = 0  # chunks, from the first, that are in its pages for good
        self.num_placed_for_selection = 0  # those that a probe can see, which counts outlines too
        self.drift: list[Float[np.ndarray, "2 tokens"]] = []  # of each of those, until the selection is made
        self.num_probed_rows = 0  # of a question that spans iterations
        self.probed_attention: Float[np.ndarray, "*layers chunk_tokens"] | float = 0.0  # what those rows paid

    @property
    def all_placed(self) -> bool:
        return self.num_placed == len(self._request.chunks)

    @property
    def is_complete(self) -> bool:
        """Whether the selection is made and every chunk placed, so that only computing is left."""
        return self.selected is not None and self.all_placed

    @property
    def needs_probe(self) -> bool:
        """Whether its selection is made from the question's attention."""
        request = self._request
        return bool(request.chunks and request.probed_layers and request.prompt.question and request.selector.ratio > 0)

    @property
    def awaits_probe(self) -> bool:
        return self.selected is None and self.needs_probe

    def keys_for(self, chunk: Chunk) -> tuple[bytes, ...]:
        """Return the keys that placing a chunk needs: its KV's, and until the selection is made its ranking's."""
        return (chunk.key, chunk.digest_key) if chunk.digest_key and self.selected is None else (chunk.key,)

    def outline_key(self, chunk: Chunk) -> bytes:
        return chunk.key + (chunk.digest_key or b"") + repr(self._request.probed_layers).encode()

    def find(self, cache: ChunkCache, key: bytes) -> CacheEntry | None:
        """Return an entry from the chunk cache, or from what was loaded for this sequence."""
        return cache[key] if key in cache else self.loaded.get(key)

    def receive(self, key: bytes, entry: CacheEntry | None, is_outline: bool) -> bool:
        """Keep the outcome of a load, unless it is no longer needed. Return whether it was kept."""
        if self.all_placed or key in self.pinned or (is_outline and self.selected is not None):
            return False
        self.loaded[key] = entry
        return True

    def pin(self, cache: ChunkCache, key: bytes, entry: CacheEntry) -> None:
        """Pin an entry, and put it into the cache if it is new."""
        self.loaded.pop(key, None)
        cache.pin(key, entry)
        self.pinned[key] = None

    def unpin_all(self, cache: ChunkCache) -> None:
        for key in self.pinned:
            cache.unpin(key)
        self.pinned.clear()
        self.loaded.clear()
        cache.trim()

    def note_encoded(self, chunk: Chunk) -> None:
        self.num_encoded_tokens += len(chunk.ids)

    def note_placed(self, is_final: bool) -> None:
        if is_final:
            self.num_placed += 1
        if self.selected is None:
            self.num_placed_for_selection += 1

    def note_drift(self, drift: list[Float[np.ndarray, "2 tokens"]]) -> None:
        if self.selected is None:
            self.drift += drift

    def note_probed(self, num_rows: int, attention: Float[np.ndarray, "*layers context"]) -> None:
        self.num_probed_rows += num_rows
        of_chunks = attention[..., self.start : self.stop]
        self.probed_attention = join_attention(self.probed_attention, of_chunks, self._request.takes_max)

    def set_selection(
        self, positions: Int[np.ndarray, " selected"], scores: np.ndarray, keeps_cached: np.ndarray | None
    ) -> None:
        """Keep the selection, and drop the drift and the outlines, which served only to make it."""
        self.selected = positions
        self.scores = scores
        if keeps_cached is not None:  # the prompt's last token is computed in full, even if it is a chunk's
            by_position = np.zeros((len(keeps_cached), self._request.max_slots + 1), bool)
            by_position[:, positions] = keeps_cached[:, positions - self.start]
            self.keeps_cached = read_only(by_position)
        self.drift = []
        self.loaded = {key: entry for key, entry in self.loaded.items() if key in self._request.keys}

    def inherit(self, parent: "BlendState") -> None:
        """Take a parent's selection. All its chunks are in the pages that it shares."""
        self.selected = parent.selected
        self.num_placed = len(self._request.chunks)
