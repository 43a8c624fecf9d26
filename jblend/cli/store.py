"""`jblend store`. None of these loads a model."""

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


@contextmanager
def _opened(store: str, verb: str = "read") -> Iterator["Folder"]:
    from jblend.store.folder import Folder

    folder = Folder.existing(store)
    with files.reporting_errors(f"{verb} the store", folder):
        yield folder


@app.command()
def stats(store: Store, as_json: options.Json = False) -> None:
    """Count documents, chunks and bytes."""
    from jblend.store import upkeep

    with _opened(store) as folder:
        found = upkeep.stats(folder)
    limit = "none" if found["limit"] is None else decimal(found["limit"])
    words = found | {"bytes": decimal(found["bytes"]), "limit": limit, "dtype": found["dtype"] or "the model's own"}
    show(
        json.dumps({"version": 1} | found) if as_json else "\n".join(f"{name}: {each}" for name, each in words.items())
    )


@app.command()
def ls(
    store: Store,
    chunks: Annotated[bool, Option("--chunks", help="List the files of KV instead: bytes and key.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line each, with a document's text.")] = False,
) -> None:
    """List the documents: chunks, files of KV, and id."""
    from jblend.store import upkeep

    with _opened(store) as folder:
        sizes = {key: each.size for key, each in folder.chunks()}
        if chunks:
            rows = [({"key": key.hex(), "bytes": size}, f"{size}\t{key.hex()}") for key, size in sizes.items()]
        else:
            rows = []
            for each in sorted(upkeep.readable(folder), key=lambda each: each.id):
                stored = len(each.keys & sizes.keys())
                line = f"{len(each.chunks)}\t{stored}\t{each.id if each.id.isprintable() else repr(each.id)}"
                rows.append(({"id": each.id, "stored": stored, "chunks": each.chunks}, line))
    for record, line in rows:
        show(json.dumps({"version": 1} | record) if as_json else line)


@app.command()
def verify(store: Store, fix: Annotated[bool, Option("--fix", help="Delete the damaged files.")] = False) -> None:
    """Check every file against its checksums."""
    from jblend.store import upkeep

    count = left = 0
    with _opened(store, "change" if fix else "read") as folder:
        for count, fault in enumerate(upkeep.verify(folder), 1):
            if fault and fix and fault.damaged:
                folder.catalog.remove([fault.name])
                show(f"{fault.name}: {fault.cause}; deleted")
            elif fault:
                left += 1
                show(f"{fault.name}: {fault.cause}")
            if count % 1000 == 0:
                log.info("%d files checked", count)
    if left:
        raise JblendError(f"{left:,} of {count:,} files cannot be used" + "; --fix deletes damaged ones" * (not fix))
    show(f"files checked: {count:,}")


@app.command()
def rm(
    store: Store, names: Annotated[list[str], Argument(metavar="ID...", help="Documents' ids, or chunks' keys.")]
) -> None:
    """Remove documents, with their KV."""
    from jblend.store import upkeep

    with _opened(store, "change") as folder:
        upkeep.remove(folder, [errors.require_text("an id", name) for name in names])
    show(f"removed: {len(set(names)):,}")


@app.command()
def gc(
    store: Store,
    limit: Annotated[str | None, Option(metavar="SIZE", help="The quota from now on, such as 200GB, or none.")] = None,
    unlisted: Annotated[bool, Option("--unlisted", help="Also delete KV that belongs to no indexed document.")] = False,
) -> None:
    """Delete what killed writers left, count the files anew, and keep the quota."""
    from jblend.store import upkeep

    changes = {} if limit is None else {"limit": None if limit.lower() == "none" else byte_count("--limit", limit)}
    with _opened(store, "change") as folder:
        used = lambda: sum(each.size for each in folder.place.under("chunks"))
        before = used()
        folder.change(**changes)
        upkeep.collect(folder, unlisted)
        show(f"chunks took {decimal(before)}, and now take {decimal(used())}")
