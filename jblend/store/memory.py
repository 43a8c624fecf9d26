"""The in-memory cache of chunks' KV and digests. An engine has one for the device, and may have one for the host."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Protocol


class CacheEntry(Protocol):
    """A chunk's KV or its digest's ranks, as a back end built them. Only the back end looks inside."""

    @property
    def nbytes(self) -> int: ...


class ChunkCache:
    """An LRU cache of `limit` bytes. A pinned entry is never evicted, so only pins keep `trim` from its limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.evictions = 0
        self.pins: Counter[bytes] = Counter()
        self._entries: dict[bytes, CacheEntry] = {}
        self._unpinned: OrderedDict[bytes, None] = OrderedDict()  # the least recently used is first
        self._discard_when_unpinned: set[bytes] = set()
        self._oversized_bytes = 0  # of entries larger than the whole cache, which evict nothing and go with their pin

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def __getitem__(self, key: bytes) -> CacheEntry:
        return self._entries[key]

    def pin(self, key: bytes, entry: CacheEntry) -> None:
        """Add `entry` unless the cache has the key, and keep it until a matching `unpin`."""
        if key not in self._entries:
            self._entries[key] = entry
            self.nbytes += entry.nbytes
            if entry.nbytes > self.limit:
                self._oversized_bytes += entry.nbytes
        self._unpinned.pop(key, None)
        self.pins[key] += 1

    def unpin(self, key: bytes) -> None:
        """Release one pin. After the last, the entry is the most recently used."""
        self.pins[key] -= 1
        if self.pins[key]:
            return
        del self.pins[key]
        size = self._entries[key].nbytes
        if size > self.limit:
            del self._entries[key]
            self.nbytes -= size
            self._oversized_bytes -= size
        else:
            self._unpinned[key] = None
        if key in self._discard_when_unpinned:
            self._discard_when_unpinned.remove(key)
            self.discard([key])

    def add(self, key: bytes, entry: CacheEntry) -> None:
        """Add `entry` as the most recently used, unless the cache has the key, and keep the limit."""
        self.pin(key, entry)
        self.unpin(key)
        self.trim()

    def held(self) -> list[bytes]:
        """Return the keys of all entries. Any thread may call this."""
        return list(self._entries)

    def discard(self, keys: Iterable[bytes]) -> None:
        """Drop these entries, if the cache has them. A pinned one goes with its last pin."""
        for key in keys:
            if key in self._unpinned:
                del self._unpinned[key]
                self.nbytes -= self._entries.pop(key).nbytes
            elif key in self._entries:
                self._discard_when_unpinned.add(key)

    def trim(self) -> None:
        """Evict the least recently used entries until the cache is within its limit."""
        while self._unpinned and self.nbytes - self._oversized_bytes > self.limit:
            key, _ = self._unpinned.popitem(last=False)
            self.nbytes -= self._entries.pop(key).nbytes
            self.evictions += 1
