"""The bounded in-memory cache of chunk KV and digests."""

from collections import OrderedDict
from typing import Protocol


class Entry(Protocol):
    """What a back end built. Only the back end looks inside."""

    @property
    def nbytes(self) -> int: ...


class ChunkCache:
    """Least recently used goes first. A request keeps its own references, so eviction never takes what it uses."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.evictions = 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()

    def peek(self, key: bytes) -> Entry | None:
        """Changes nothing, so a plan may call it."""
        return self._entries.get(key)

    def keep(self, key: bytes, entry: Entry) -> None:
        """Add an entry, or mark it as just used. One that is larger than the whole cache evicts nothing."""
        if key in self._entries:
            self._entries.move_to_end(key)
        elif entry.nbytes <= self.limit:
            self._entries[key] = entry
            self.nbytes += entry.nbytes
        while self.nbytes > self.limit:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
            self.evictions += 1
