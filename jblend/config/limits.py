"""The sizes that the scheduler plans within and the back end compiles for."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jblend.config.buckets import cut
from jblend.config.model import Window

LONGEST_DIGEST_PIECE = 2048  # in tokens
MAX_GPU_ENCODE_TOKENS = 512


class BuildCall(NamedTuple):
    """One call of the model, on the way to a chunk's KV or to the ranking for its digests."""

    piece: range  # the chunk's tokens that this pass is over: all of them, but for the digest of a long chunk
    rows: range  # the part of that pass which this call runs. A digest's pass is the piece and an instruction.


@dataclass(frozen=True)
class Limits:
    """An engine's sizes, once `choose_limits` has filled in what the settings left open.

    A page holds the KV of `page_size` positions for one group of layers; see `ModelConfig.groups`.
    """

    context: int  # the most tokens of a sequence: `max_model_len`, or else the model's context
    model_context: int  # how chunks are encoded follows this one, so that `max_model_len` changes no key
    cpu: bool  # the engine runs in a CPU's form, and not in a GPU's
    pages: int  # for requests; the scratch pages come after them in the pool
    scratch_pages: int  # for whichever chunk is being encoded
    page_size: int
    max_sequences: int
    max_batched_tokens: int
    chunk_cache_bytes: int
    policy: str
    prefix_cache: bool
    tiered: bool  # a chunk that the device lacks may yet come from host memory or the store
    max_adapters: int
    windows: tuple[Window, ...]  # for each group of layers
    instruction_tokens: int  # the digest pass puts so many after a chunk

    @cached_property
    def num_layer_groups(self) -> int:
        """A page table has an entry for each group of layers, side by side, for each `page_size` tokens."""
        return len(self.windows)

    @property
    def has_windows(self) -> bool:
        """Whether any layer has a sliding window."""
        return any(window.size for window in self.windows)

    @property
    def max_outputs(self) -> int:
        """How many rows of one step can yield logits: one a sequence, or many when scoring."""
        return min(max(self.max_sequences, 32), self.max_batched_tokens)

    @property
    def short_prefix(self) -> int:
        """The longest prefix that gets no prefill step of its own: it takes about as long as reading the weights."""
        return self.max_batched_tokens // 16

    @property
    def block_size(self) -> int:
        """The tokens in a block of cached KV."""
        return 16 if self.cpu else 64

    @property
    def max_encode_tokens(self) -> int:
        """The most tokens of one call that encodes: whole blocks, and within the budget if that holds one."""
        tokens = max(self.max_batched_tokens // self.block_size, 1) * self.block_size
        return tokens if self.cpu else min(tokens, MAX_GPU_ENCODE_TOKENS)

    def build_calls(self, tokens: int, is_digest: bool) -> tuple[BuildCall, ...]:
        """Return the calls that encode a chunk, or digest it. No load changes them, so none changes the result."""
        if not is_digest:
            return tuple(BuildCall(range(tokens), rows) for rows in cut(tokens, self.max_encode_tokens))
        longest_piece = min(LONGEST_DIGEST_PIECE, self.model_context - self.instruction_tokens)
        return tuple(
            BuildCall(piece, rows)
            for piece in cut(tokens, longest_piece)
            for rows in cut(len(piece) + self.instruction_tokens, self.max_batched_tokens)
        )

    def pages_for(self, tokens: int) -> int:
        """Return how many pages hold the KV of so many tokens, in all layers."""
        return pages_per_group(tokens, self.page_size) * self.num_layer_groups

    def slots_in(self, pages: int) -> int:
        """Return how many tokens' KV so many pages can hold, in all layers."""
        return pages // self.num_layer_groups * self.page_size

    def peak_pages(self, at_once: int, slots: int, branches: int = 1) -> int:
        """Return the most pages that a request ever holds.

        It starts with `at_once` tokens in all layers. Then each of its samples or beams grows to `slots` tokens,
        of which a windowed layer keeps only what it sees. They share the pages before that of the last starting token.
        """
        shared = (at_once - 1) // self.page_size
        unwindowed = shared + branches * (pages_per_group(slots, self.page_size) - shared)
        at_end = 0
        for size, sinks in self.windows:
            if size:  # a window need not start where a page does, hence the one page more
                visible = pages_per_group(sinks, self.page_size) + pages_per_group(size - 1, self.page_size) + 1
                at_end += min(unwindowed, branches * visible)
            else:
                at_end += unwindowed
        return max(self.pages_for(at_once), at_end)


def pages_per_group(tokens: int, page_size: int) -> int:
    """Return how many pages hold so many tokens in one group of layers: the quotient, rounded up."""
    return -(-tokens // page_size)
