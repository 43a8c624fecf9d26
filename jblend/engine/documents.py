"""Do the work of `Engine`'s methods on documents, which describe the arguments.

The store's modules are imported where they are used, since an engine without a store needs none of their libraries.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jblend import errors
from jblend.engine.handle import Handle, raise_first_error
from jblend.engine.input_processor import InputProcessor
from jblend.errors import JblendError
from jblend.host import files
from jblend.messages.request import Request
from jblend.scheduler.loop import Loop

if TYPE_CHECKING:
    from jblend.engine.indexing.indexer import Indexed
    from jblend.engine.indexing.sources import Paths
    from jblend.store.folder import Folder

log = logging.getLogger(__name__)


def encode(loop: Loop, requests: list[Request]) -> None:
    """Run requests that only encode, wait for their writes, and warn if the cache or the store did not keep them."""
    tiers = loop.loader.tiers if loop.loader else None
    evictions_before = tiers.counts["store_evictions"] if tiers else 0
    raise_first_error([Handle(sequence) for sequence in loop.run_to_completion(requests, loop.clock.now())])
    keys = {key for request in requests for key in request.chunk_keys}
    if tiers is None:
        dropped = sum(key not in loop.state.cache for key in keys)
        if dropped:
            log.warning("%d of %d documents did not fit in the cache; raise chunk_cache_bytes", dropped, len(keys))
        return
    tiers.flush()
    if tiers.counts["store_evictions"] > evictions_before:
        folder = store_folder(loop)
        with files.reporting_errors("read the store", folder):
            dropped = sum(not folder.holds(key, None) for key in keys)
        if dropped:
            log.warning("%d of %d documents did not fit in the store; raise store_bytes", dropped, len(keys))


def index(loop: Loop, processor: InputProcessor, paths: "Paths", options: Mapping[str, Any]) -> "Indexed":
    from jblend.engine.indexing.indexer import Indexer, Options

    return Indexer(processor, loop, store_folder(loop), errors.build(Options, "index", options)).run(paths)


def passages(loop: Loop) -> Iterator[tuple[str, str]]:
    from jblend.store import upkeep

    folder = store_folder(loop)
    with files.reporting_errors("read the store", folder):
        yield from upkeep.passages(folder)


def remove(loop: Loop, processor: InputProcessor, ids: Sequence[str]) -> None:
    from jblend.store import upkeep

    names = [errors.require_text("an id", id) for id in errors.require_list("ids", ids, "strings")]
    folder = store_folder(loop)
    assert loop.loader is not None
    with files.reporting_errors("change the store", folder):
        loop.loader.tiers.wait()
        forget(loop, upkeep.remove(folder, names))
    if processor.corpus:
        processor.corpus.expire()


def forget(loop: Loop, keys: Iterable[bytes]) -> None:
    """Drop chunks from device and host memory."""
    if loop.loader:
        loop.loader.forget(loop.state, keys)
    else:
        loop.state.cache.discard(keys)


def store_folder(loop: Loop) -> "Folder":
    if loop.loader is None or loop.loader.tiers.folder is None:
        raise JblendError("this engine has no store; make it with store=PATH")
    return loop.loader.tiers.folder
