"""Keep the text index of one salt and one tokenizer: a folder of segments, which any process may add to.

Every change writes new segments and then deletes those that they replace, so a kill can only leave a document in two.
"""

import errno
import logging
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from jblend.store.entry import DamagedFile, NewerFormat
from jblend.store.filesystem import PARTIAL_NAME, FileInfo
from jblend.store.folder import Folder
from jblend.store.segment import IndexEntry, Segment

log = logging.getLogger(__name__)

INDEXES = "index"  # the folder that holds them all
SEGMENT_NAME = re.compile(r"index/[0-9a-f]{32}-[0-9a-f]{32}/[0-9a-f]{16}\.safetensors")
SEGMENT_TOKENS = 2**22  # segments are merged up to this size: each more costs every search, and a larger one each `rm`
MAX_ATTEMPTS = 20  # at a change that other processes keep getting in the way of


class IndexFiles(NamedTuple):
    """The files of an index at one moment, by name."""

    segments: dict[str, Segment]
    unusable: dict[str, DamagedFile | NewerFormat]


class TextIndex:
    """Reads and changes one index. Any thread may call its methods, which raise `OSError` if the folder fails."""

    def __init__(self, folder: Folder, name: str) -> None:
        """`name` is "SALT-TOKENIZER", with a hash of each."""
        self.name = name
        self._folder = folder
        self._file_system = folder.file_system
        self._parsed: dict[FileInfo, Segment | DamagedFile | NewerFormat] = {}
        self._reading = threading.Lock()

    @staticmethod
    def all_in(folder: Folder) -> Iterator["TextIndex"]:
        """Yield the indexes of all salts and tokenizers."""
        for name in folder.file_system.list_subfolders(INDEXES):
            yield TextIndex(folder, name)

    @property
    def salt_hash(self) -> str:
        return self.name.partition("-")[0]

    def read(self) -> IndexFiles:
        """List the segments, and read those that are new since the last call."""
        with self._reading:
            for _ in range(MAX_ATTEMPTS):
                listing = [file for file in self._list() if SEGMENT_NAME.fullmatch(file.name)]
                self._parsed = {file: self._parsed[file] for file in listing if file in self._parsed}
                try:
                    for file in listing:
                        if file not in self._parsed:
                            self._parsed[file] = self._parse(file.name)
                except FileNotFoundError:  # it was merged into one that is newer than the listing
                    continue
                files = IndexFiles({}, {})
                for file in listing:
                    parsed = self._parsed[file]
                    if isinstance(parsed, Segment):
                        files.segments[file.name] = parsed
                    else:
                        files.unusable[file.name] = parsed
                return files
        raise OSError(errno.EBUSY, "its index keeps changing")

    def add(self, entries: Sequence[IndexEntry]) -> None:
        """Add documents, each in place of any with its key. Those that the index has as they are cost no write."""
        self._change(lambda files: self._try_to_add(files, entries))

    def remove(self, keys: Collection[bytes]) -> None:
        """Leave no file that holds the ids of these documents, and so none that is partial or cannot be read."""
        self._change(lambda files: self._try_to_remove(files, keys))

    def remove_outdated(self, is_current: Callable[[IndexEntry], bool]) -> None:
        """Drop the entries that `is_current` refuses. It may be slow: under the lock it is asked only about those."""
        entries = (entry for segment in self.read().segments.values() for entry in segment.entries())
        suspects = {entry.key for entry in entries if not is_current(entry)}

        def attempt(files: IndexFiles) -> bool:
            for name, segment in files.segments.items():
                kept = [entry for entry in segment.entries() if entry.key not in suspects or is_current(entry)]
                if len(kept) < len(segment.stamps) and not self._replace([name], kept):
                    return False
            return True

        self._change(attempt)

    def _change(self, attempt: Callable[[IndexFiles], bool]) -> None:
        """Call `attempt` under the store's lock until it returns True. Only at a URL can others get in its way."""
        self.read()  # the first read is long, so it is done before others have to wait
        for _ in range(MAX_ATTEMPTS):
            with self._folder.catalog.locked():
                if attempt(self.read()):
                    return
        raise OSError(errno.EBUSY, "other processes keep changing its index")

    def _try_to_add(self, files: IndexFiles, entries: Sequence[IndexEntry]) -> bool:
        for name, error in files.unusable.items():
            if isinstance(error, DamagedFile):
                log.warning("deleting %s/%s, as %s; index its documents again to find them", self._folder, name, error)
                self._file_system.remove(name)

        new = {}
        outdated: set[str] = set()
        for entry in entries:
            stamps = {
                name: segment.stamp_by_key[entry.key]
                for name, segment in files.segments.items()
                if entry.key in segment.stamp_by_key
            }
            if set(stamps.values()) != {entry.stamp}:
                new[entry.key] = entry
                outdated |= stamps.keys()
        if not new:
            return True

        # A segment is merged with what is at least half its size, so there are few, and each is seldom written again.
        merged = list(outdated)
        tokens = sum(len(entry.ids) for entry in new.values()) + sum(len(files.segments[name].ids) for name in outdated)
        for name in sorted(files.segments.keys() - outdated, key=lambda name: len(files.segments[name].ids)):
            size = len(files.segments[name].ids)
            if size <= 2 * tokens and size + tokens <= SEGMENT_TOKENS:
                merged.append(name)
                tokens += size
        earlier = {entry.key: entry for name in merged for entry in files.segments[name].entries()}
        return self._replace(merged, list((earlier | new).values()))

    def _try_to_remove(self, files: IndexFiles, keys: Collection[bytes]) -> bool:
        for name in [*files.unusable, *(file.name for file in self._list() if PARTIAL_NAME.fullmatch(file.name))]:
            log.warning("deleting %s/%s, which cannot be read, and may hold a removed document", self._folder, name)
            self._file_system.remove(name)
        holders = [name for name, segment in files.segments.items() if not segment.stamp_by_key.keys().isdisjoint(keys)]
        for name in holders:
            self._replace([name], [entry for entry in files.segments[name].entries() if entry.key not in keys])
        return not holders  # or else look again, since another process may have copied them meanwhile

    def _replace(self, old_names: list[str], entries: list[IndexEntry]) -> bool:
        """Write entries as new segments, and delete the old ones. Returns False if it has taken that back.

        It does so if another process has replaced one of the old ones first, since that may have removed a document.
        """
        new_names = []
        for group in _groups(entries):
            new_names.append(f"{INDEXES}/{self.name}/{secrets.token_hex(8)}.safetensors")
            self._file_system.write_atomically(new_names[-1], Segment.build(group).serialize(self.name))
        is_first = set(old_names) <= {file.name for file in self._list()}
        for name in old_names if is_first else new_names:
            self._file_system.remove(name)
        return is_first

    def _list(self) -> Iterator[FileInfo]:
        return self._file_system.list_subfolder(f"{INDEXES}/{self.name}")

    def _parse(self, name: str) -> Segment | DamagedFile | NewerFormat:
        try:
            return Segment.parse(self._file_system.read(name), self.name)
        except (DamagedFile, NewerFormat) as error:
            return type(error)(str(error))  # without its traceback, which holds the file's bytes


def _groups(entries: list[IndexEntry]) -> Iterator[list[IndexEntry]]:
    """Divide entries into groups of up to `SEGMENT_TOKENS`. A larger document is a group by itself."""
    group: list[IndexEntry] = []
    tokens = 0
    for entry in entries:
        if group and tokens + len(entry.ids) > SEGMENT_TOKENS:
            yield group
            group = []
            tokens = 0
        group.append(entry)
        tokens += len(entry.ids)
    if group:
        yield group
