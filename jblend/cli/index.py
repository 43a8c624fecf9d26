"""`jblend index`."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from jblend import Engine, JblendError
from jblend.cli import options
from jblend.cli.terminal import quiet, show


def index(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Text, Markdown, JSON Lines or CSV; or folders.")],
    store: Annotated[str, Option(help="A folder, or an fsspec URL.")],
    model: options.Model = options.EVERYDAY_MODEL,
    adapter: options.Adapter = None,
    chunk_tokens: Annotated[int | None, Option(help="The longest chunk. By default 512.")] = None,
    digests: Annotated[bool, Option(help="Only QCFuse needs them. They triple the time.")] = True,
    store_dtype: Annotated[str | None, Option(help="For a new store: float16, bfloat16 or int8.")] = None,
    limit: Annotated[str | None, Option(metavar="SIZE", help="The store's quota from now on, such as 200GB.")] = None,
    text_column: Annotated[str | None, Option(help="In CSV and JSON Lines, where it is not `text`.")] = None,
    id_column: Annotated[str | None, Option(help="Likewise, where it is not `id`.")] = None,
    cache_salt: Annotated[str, Option(help="That of the prompts that will use these documents.")] = "",
    shard: Annotated[str | None, Option(metavar="I/N", help="Index only the Ith of N parts of the documents.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write nothing, and estimate tokens, bytes and time.")] = False,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Split documents into chunks, and encode them into a store. Run it again to resume."""
    from jblend.engine.indexing import indexer, sources

    wanted = indexer.Options(chunk_tokens, digests, shard, dry_run, text_column, id_column, cache_salt)
    with quiet("jblend.engine.indexing.sources", everything=True):
        sources.find(paths, None)  # before the model takes its time
    settings = {
        "dtype": dtype,
        "store": store,
        "store_dtype": store_dtype,
        "store_bytes": limit,
        "chunk_cache_bytes": 0,
        "max_adapters": int(adapter is not None),
    }
    settings |= options.settings(setting) | ({"store_bytes": None} if dry_run else {})
    with quiet("jblend.backends.chunks"):
        done = Engine.from_pretrained(model, **settings).index(paths, adapter=adapter, **asdict(wanted))
    work, about = ("to encode", "about ") if dry_run else ("encoded", "")
    time = timedelta(seconds=round(done.seconds))
    lines = [
        f"documents: {done.documents:,}" + f" ({done.replaced:,} replace an earlier text)" * bool(done.replaced),
        f"chunks: {done.chunks:,} ({done.done:,} stored already, {done.duplicates:,} duplicates)",
        f"{work}: {done.tokens:,} tokens, {about}{decimal(done.bytes)}, in {about}{time}",
        *[f"evicted to keep the store's limit: {done.evicted:,} chunks; raise it with --limit"] * bool(done.evicted),
    ]
    show(json.dumps({"version": 1} | asdict(done)) if as_json else "\n".join(lines))
    if done.failed:
        raise JblendError(f"files or rows left out, for the causes above: {done.failed:,}")
    if not done.documents and shard is None:
        raise JblendError("there is nothing to index: the files hold no text")
