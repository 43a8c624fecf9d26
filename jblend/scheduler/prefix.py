"""The prefix cache's index: which page holds the exact KV of which tokens."""

from hashlib import sha256

import numpy as np

from jblend.config.limits import Limits
from jblend.host.hashing import tagged_hash
from jblend.messages.request import Adapter


class Chain:
    """A sequence's full pages. Each one's key hashes the key before it and its own tokens.

    The first hashes the salt and the adapter's contents.
    """

    def __init__(self, tokens: np.ndarray, limits: Limits, salt: str, adapter: Adapter | None) -> None:
        self._tokens, self._page_size, self._groups = tokens, limits.page_size, limits.groups
        self._keys = [tagged_hash(salt=salt.encode(), adapter=adapter.key if adapter else b"")]

    def tokens(self, index: int) -> bytes:
        start = index // self._groups * self._page_size
        return self._tokens[start : start + self._page_size].tobytes()

    def key(self, index: int) -> bytes:
        keys = self._keys
        while len(keys) <= index + 1:
            keys.append(sha256(keys[-1] + self.tokens(len(keys) - 1)).digest())
        return keys[index + 1]


class PrefixIndex:
    def __init__(self) -> None:
        self.pages: dict[bytes, int] = {}
        self.contents: dict[int, tuple[bytes, bytes]] = {}  # a page's key and tokens

    def publish(self, page: int, chain: Chain, index: int) -> None:
        """Where two requests computed the same page side by side, the first stays."""
        if (key := chain.key(index)) not in self.pages:
            self.pages[key], self.contents[page] = page, (key, chain.tokens(index))

    def forget(self, page: int) -> None:
        del self.pages[self.contents.pop(page)[0]]

    def match(self, chain: Chain, most: int, gone: set[int]) -> tuple[list[int], int]:
        """The cached pages that `chain` starts with, short of any in `gone`; and how many had their tokens compared."""
        found: list[int] = []
        for index in range(most):
            page = self.pages.get(chain.key(index))
            if page is None or page in gone:
                break
            if self.contents[page][1] != chain.tokens(index):
                return found, index + 1
            found.append(page)
        return found, len(found)
