"""The prefix cache's index: which page holds the KV of which tokens."""

from hashlib import sha256
from typing import NamedTuple

import numpy as np

from jblend.config.limits import Limits
from jblend.host.hashing import tagged_hash
from jblend.messages.request import Request


class PageHashes:
    """The keys of a sequence's full pages, by their index in its page table. They are computed on demand.

    Each key hashes the key before it and the page's tokens. The chain starts from the salt and the adapter's contents.
    The page in which a round's first chunk starts also hashes the round's key, so blended KV never passes for exact.
    """

    def __init__(self, tokens: np.ndarray, limits: Limits, request: Request) -> None:
        self._tokens = tokens
        self._page_size = limits.page_size
        self._num_layer_groups = limits.num_layer_groups
        adapter_key = request.adapter.key if request.adapter else b""
        self._keys = [tagged_hash(salt=request.prompt.cache_salt.encode(), adapter=adapter_key)]
        self._round_keys: dict[int, bytes] = {}  # by index in the page table
        for round in request.rounds:
            if round.chunks and round.key:
                index = round.start // limits.page_size * limits.num_layer_groups
                self._round_keys[index] = self._round_keys.get(index, b"") + round.key

    def token_bytes(self, index: int) -> bytes:
        start = index // self._num_layer_groups * self._page_size
        return self._tokens[start : start + self._page_size].tobytes()

    def key(self, index: int) -> bytes:
        keys = self._keys
        while len(keys) <= index + 1:
            page = len(keys) - 1
            keys.append(sha256(keys[-1] + self.token_bytes(page) + self._round_keys.get(page, b"")).digest())
        return keys[index + 1]


class PrefixMatch(NamedTuple):
    """The outcome of a look-up in the prefix cache."""

    pages: list[int]
    num_verified: int  # how many pages had their tokens compared


class PrefixIndex:
    """The published pages, by key. A hit also compares the tokens, so a colliding hash is a miss."""

    def __init__(self) -> None:
        self.pages: dict[bytes, int] = {}
        self.contents: dict[int, tuple[bytes, bytes]] = {}  # each page's key and tokens

    def publish(self, page: int, hashes: PageHashes, index: int) -> None:
        """Add the page at `index` of a sequence's table. Where two computed the same page, the first stays."""
        key = hashes.key(index)
        if key not in self.pages:
            self.pages[key] = page
            self.contents[page] = (key, hashes.token_bytes(index))

    def forget(self, page: int) -> None:
        key, _ = self.contents.pop(page)
        del self.pages[key]

    def match(self, hashes: PageHashes, max_pages: int, evicted: set[int]) -> PrefixMatch:
        """Return the published pages that a sequence starts with, up to the first that this plan has evicted."""
        matched: list[int] = []
        for index in range(max_pages):
            page = self.pages.get(hashes.key(index))
            if page is None or page in evicted:
                break
            _, token_bytes = self.contents[page]
            if token_bytes != hashes.token_bytes(index):
                return PrefixMatch(matched, num_verified=index + 1)
            matched.append(page)
        return PrefixMatch(matched, num_verified=len(matched))
