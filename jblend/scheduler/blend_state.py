"""A sequence's chunks on their way into its pages, and the selection of their tokens to recompute."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.messages.plan import join_attention, read_only
from jblend.messages.request import Chunk, Request, Round
from jblend.store.memory import CacheEntry, ChunkCache


class BlendState:
    """How far a blend has come. It takes one round at a time, and what it counts is of that round's chunks.

    A preemption keeps the selections, and the chunks are then placed again.
    An outline is a chunk's KV with zeros wherever a probe does not look. The store gives one sooner than the whole.
    """

    __slots__ = (
        "_request", "drift", "keeps_cached", "loaded", "num_encoded_tokens", "num_placed", "num_placed_for_selection",
        "num_probed_rows", "pinned", "probed_attention", "round", "scores", "selections",
    )  # fmt: skip

    def __init__(self, request: Request) -> None:
        self._request = request
        # For each round, the positions to recompute; None until they are chosen.
        self.selections: list[Int[np.ndarray, " selected"] | None] = [None] * len(request.rounds)
        self.scores = np.zeros(request.rounds[-1].tokens.stop)
        self.keeps_cached: Bool[np.ndarray, "layers context"] | None = None  # see `Compute`
        self.num_encoded_tokens = 0
        self.pinned: dict[bytes, None] = {}  # the keys that it has pinned in the chunk cache, in order
        self.loaded: dict[bytes, CacheEntry | None] = {}  # from the lower tiers, and not pinned yet; None is a miss
        self.start_round(0)

    def start_round(self, number: int) -> None:
        self.round = self._request.rounds[number]
        self.num_placed = 0  # chunks, from the first, that are in its pages for good
        self.num_placed_for_selection = 0  # those that a probe can see, which counts outlines too
        self.drift: list[Float[np.ndarray, "2 tokens"]] = []  # of each of those, until the selection is made
        self.num_probed_rows = 0  # of a question that spans iterations
        self.probed_attention: Float[np.ndarray, "*layers chunk_tokens"] | float = 0.0  # what those rows paid

    @property
    def selected(self) -> Int[np.ndarray, " selected"] | None:
        return self.selections[self.round.number]

    @property
    def unplaced(self) -> tuple[Chunk, ...]:
        return self.round.chunks[self.num_placed :]

    @property
    def all_placed(self) -> bool:
        return self.num_placed == len(self.round.chunks)

    @property
    def in_last_round(self) -> bool:
        return self.round is self._request.rounds[-1]

    @property
    def is_complete(self) -> bool:
        """Whether every selection is made and every chunk placed, so that only computing is left."""
        return self.in_last_round and self.selected is not None and self.all_placed

    @property
    def needs_probe(self) -> bool:
        return self._request.needs_probe(self.round)

    @property
    def awaits_probe(self) -> bool:
        return self.selected is None and self.needs_probe

    @property
    def needs_rankings(self) -> bool:
        """Whether a probe may yet look at these chunks: this round's, or a later round's in this request or another."""
        return self.selected is None or not self.in_last_round or self.round.key is not None

    def keys_for(self, chunk: Chunk) -> tuple[bytes, ...]:
        """Return the keys that placing a chunk needs: its KV's, and any ranking's."""
        return (chunk.key, chunk.digest_key) if chunk.digest_key and self.needs_rankings else (chunk.key,)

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
        of_chunks = attention[..., self.round.positions]
        self.probed_attention = join_attention(self.probed_attention, of_chunks, self._request.takes_max)

    def set_selection(
        self,
        round: Round,
        indices: Int[np.ndarray, " selected"],
        scores: Float[np.ndarray, " chunk_tokens"],
        keeps_cached: Bool[np.ndarray, "layers chunk_tokens"] | None,
    ) -> None:
        """Keep a choice among a round's chunk tokens. Drop the drift and the outlines, which served only to make it."""
        positions = round.positions[indices]
        self.selections[round.number] = positions
        self.scores[round.tokens] = scores
        if keeps_cached is not None:
            by_position = np.zeros((len(keeps_cached), self._request.max_slots + 1), bool)
            if self.keeps_cached is not None:  # copied, since plans hold it
                by_position |= self.keeps_cached
            by_position[:, positions] = keeps_cached[:, indices]
            self.keeps_cached = read_only(by_position)
        self.drift = []
        self.loaded = {key: entry for key, entry in self.loaded.items() if key in self._request.keys}

    def inherit(self, parent: "BlendState") -> None:
        """Take a parent's selections. All its chunks are in the pages that it shares."""
        self.selections = parent.selections
        self.round = parent.round
        self.num_placed = len(self.round.chunks)
