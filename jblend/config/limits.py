"""The sizes that the scheduler plans within and the back end compiles for."""

from dataclasses import dataclass
from functools import cached_property

from jblend.config.model import Window

# The digest pass holds a piece twice, and its scratch pages are set aside for good.
LONGEST_DIGEST_PIECE = 2048


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler plans within and the back end compiles for."""

    context: int  # the most tokens of a sequence: `max_model_len`, or else the model's context
    model_context: int  # how chunks are encoded follows this one, so that `max_model_len` changes no key
    cpu: bool
    pages: int  # for requests; the scratch pages come after them
    scratch_pages: int  # for whichever chunk is being encoded
    page_size: int
    max_sequences: int
    max_batched_tokens: int
    chunk_cache_bytes: int
    policy: str
    prefix_cache: bool
    tiered: bool  # a chunk that the device lacks may yet come from a lower tier
    max_adapters: int
    windows: tuple[Window, ...]  # for each group of layers

    @cached_property
    def groups(self) -> int:
        """A page table has so many entries, side by side, for each `page_size` positions."""
        return len(self.windows)

    @property
    def slides(self) -> bool:
        return any(each.size for each in self.windows)

    @property
    def max_outputs(self) -> int:
        """The rows of one step that can yield logits: one a sequence, or many when scoring."""
        return min(max(self.max_sequences, 32), self.max_batched_tokens)

    @property
    def short_prefix(self) -> int:
        """About as many tokens as can be computed in the time that it takes to read the weights."""
        return self.max_batched_tokens // 16

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.groups

    def slots_in(self, pages: int) -> int:
        return pages // self.groups * self.page_size

    def peak_pages(self, at_once: int, slots: int, branches: int = 1) -> int:
        """The most that a request holds: `at_once` tokens to start with, and later what its layers see of `slots`.

        Its branches share the pages before the last of those tokens.
        """
        count = lambda tokens: -(-tokens // self.page_size)
        shared = (at_once - 1) // self.page_size
        whole = shared + branches * (count(slots) - shared)
        seen = (
            min(whole, branches * (count(sinks) + count(size - 1) + 1)) if size else whole
            for size, sinks in self.windows
        )
        return max(self.pages_for(at_once), sum(seen))
