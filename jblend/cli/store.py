"""`jblend store`: the commands that look after a store. None of them loads a model."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option, Typer

from jblend import JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import show
from jblend.config.settings import byte_count
from jblend.host import files

if TYPE_CHECKING:
    from jblend.store.folder import Folder

log = logging.getLogger(__name__)
app = Typer(help="Look after a chunk store.", no_args_is_help=True, rich_markup_mode=None)
Store = Annotated[str, Argument(metavar="STORE", help="A folder, or an fsspec URL.")]
Salt = Annotated[str, Option(help="Mean the documents that were registered with a server under this salt.")]


@contextmanager
def _opened(store: str, verb: str = "read") -> Iterator["Folder"]:
    """Open a store that exists. An `OSError` in the block is reported as "cannot VERB the store"."""
    from jblend.store.folder import Folder

    folder = Folder.open_existing(store)
    with files.reporting_errors(f"{verb} the store", folder):
        yield folder


@app.command()
def stats(store: Store, as_json: options.Json = False) -> None:
    """Count documents, chunks and bytes."""
    from jblend.store import upkeep

    with _opened(store) as folder:
        counts = upkeep.stats(folder)
    if as_json:
        show(json.dumps({"version": 1} | counts._asdict()))
        return
    readable = counts._asdict() | {
        "bytes": decimal(counts.bytes),
        "index_bytes": decimal(counts.index_bytes),
        "limit": "none" if counts.limit is None else decimal(counts.limit),
        "dtype": counts.dtype or "the model's own",
    }
    show("\n".join(f"{name}: {value}" for name, value in readable.items()))


@app.command()
def ls(
    store: Store,
    chunks: Annotated[bool, Option("--chunks", help="List the files of KV instead: bytes and key.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line each, with a document's text.")] = False,
    cache_salt: Salt = "",
) -> None:
    """List the documents: chunks, files of KV, and id.

    Files are counted across models, settings and earlier texts, so they can outnumber the chunks.
    """
    from jblend.store import upkeep

    salt = errors.require_text("--cache-salt", cache_salt)
    with _opened(store) as folder:
        sizes = {key: file.size for key, file in folder.chunks()}
        documents = [] if chunks else list(upkeep.readable_documents(folder, salt))
    if chunks:
        for key, size in sizes.items():
            show(json.dumps({"version": 1, "key": key.hex(), "bytes": size}) if as_json else f"{size}\t{key.hex()}")
    for document in sorted(documents, key=lambda document: document.id):
        stored = len(document.keys & sizes.keys())
        if as_json:
            show(json.dumps({"version": 1, "id": document.id, "stored": stored, "chunks": document.chunks}))
        else:
            printable_id = document.id if document.id.isprintable() else repr(document.id)
            show(f"{len(document.chunks)}\t{stored}\t{printable_id}")


@app.command()
def verify(store: Store, fix: Annotated[bool, Option("--fix", help="Delete the damaged files.")] = False) -> None:
    """Check every file against its checksums."""
    from jblend.store import upkeep

    checked = 0
    unusable = 0
    with _opened(store, "change" if fix else "read") as folder:
        for checked, fault in enumerate(upkeep.verify(folder), 1):
            if fault and fix and fault.damaged:
                folder.catalog.delete_files([fault.name])
                show(f"{fault.name}: {fault.cause}; deleted")
            elif fault:
                unusable += 1
                show(f"{fault.name}: {fault.cause}")
            if checked % 1000 == 0:
                log.info("%d files checked", checked)
    if unusable:
        hint = "" if fix else "; --fix deletes damaged ones"
        raise JblendError(f"{unusable:,} of {checked:,} files cannot be used{hint}")
    show(f"files checked: {checked:,}")


@app.command()
def rm(
    store: Store,
    names: Annotated[list[str], Argument(metavar="ID...", help="Documents' ids, or chunks' keys.")],
    cache_salt: Salt = "",
) -> None:
    """Remove documents, with their KV."""
    from jblend.store import upkeep

    salt = errors.require_text("--cache-salt", cache_salt)
    with _opened(store, "change") as folder:
        upkeep.remove(folder, [errors.require_text("an id", name) for name in names], salt)
    show(f"removed: {len(set(names)):,}")


@app.command()
def gc(
    store: Store,
    limit: Annotated[str | None, Option(metavar="SIZE", help="The quota from now on, such as 200GB, or none.")] = None,
    unlisted: Annotated[bool, Option("--unlisted", help="Also delete KV that belongs to no indexed document.")] = False,
) -> None:
    """Delete what killed writers left, count the files anew, and keep the quota."""
    from jblend.store import upkeep

    changes = {}
    if limit is not None:
        changes["limit"] = None if limit.lower() == "none" else byte_count("--limit", limit)
    with _opened(store, "change") as folder:
        bytes_before = _chunk_bytes(folder)
        folder.update_settings(**changes)
        upkeep.collect_garbage(folder, unlisted)
        show(f"chunks took {decimal(bytes_before)}, and now take {decimal(_chunk_bytes(folder))}")


def _chunk_bytes(folder: "Folder") -> int:
    """Return the size of all chunk files, partial ones included."""
    return sum(file.size for file in folder.file_system.list_files("chunks"))
