"""`jblend index`: encode a corpus into a store."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Argument, Option

from jblend import Engine, JblendError
from jblend.cli import options
from jblend.cli.terminal import quiet, show

if TYPE_CHECKING:
    from jblend.engine.indexing.indexer import Indexed


def index(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Text, HTML, PDF or tables; or folders.")],
    store: Annotated[str, Option(help="A folder, or an fsspec URL.")],
    model: options.Model = options.EVERYDAY_MODEL,
    adapter: options.Adapter = None,
    chunk_tokens: Annotated[int | None, Option(help="The longest chunk. By default 512.")] = None,
    link_tokens: Annotated[
        int | None, Option(help="Encode each chunk behind so many earlier tokens of its document. 0 is off.")
    ] = None,
    digests: Annotated[bool, Option(help="Only QCFuse needs them. They triple the time.")] = True,
    store_dtype: Annotated[str | None, Option(help="For a new store: float16, bfloat16 or int8.")] = None,
    limit: Annotated[str | None, Option(metavar="SIZE", help="The store's quota from now on, such as 200GB.")] = None,
    text_column: Annotated[str | None, Option(help="In a table, where it is not `text`.")] = None,
    id_column: Annotated[str | None, Option(help="Likewise, where it is not `id`.")] = None,
    cache_salt: Annotated[str, Option(help="That of the prompts that will use these documents.")] = "",
    shard: Annotated[str | None, Option(metavar="I/N", help="Index only the Ith of N parts of the documents.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write nothing, and estimate tokens, bytes and time.")] = False,
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Split documents into chunks, and encode them into a store. Run it again to resume."""
    from jblend.engine.indexing import indexer, sources

    # Bad options and missing files are refused before the model takes its time to load.
    index_options = indexer.Options(
        chunk_tokens=chunk_tokens,
        link_tokens=link_tokens,
        digests=digests,
        shard=shard,
        dry_run=dry_run,
        text_column=text_column,
        id_column=id_column,
        cache_salt=cache_salt,
        encoding=encoding,
    )
    with quiet("jblend.engine.indexing.sources", everything=True):  # the run itself gives the same warnings
        sources.find_files(paths, store_root=None)

    settings: dict[str, Any] = {
        "dtype": dtype,
        "store": store,
        "store_dtype": store_dtype,
        "store_bytes": limit,
        "chunk_cache_bytes": 0,
        "max_adapters": 0 if adapter is None else 1,
    }
    settings |= options.settings(setting)
    if dry_run:
        settings["store_bytes"] = None  # a new quota would be written, and could evict
    with quiet("jblend.backends.chunks"):
        engine = Engine.from_pretrained(model, **settings)
        result = engine.index(paths, adapter=adapter, **asdict(index_options))

    show(json.dumps({"version": 1} | asdict(result)) if as_json else _summarize(result, dry_run))
    if result.failed:
        raise JblendError(f"files or rows left out, for the causes above: {result.failed:,}")
    if not result.documents and shard is None:
        raise JblendError("there is nothing to index: the files hold no text")


def _summarize(result: "Indexed", dry_run: bool) -> str:
    replaced = f" ({result.replaced:,} replace an earlier text)" if result.replaced else ""
    duration = timedelta(seconds=round(result.seconds))
    lines = [
        f"documents: {result.documents:,}{replaced}",
        f"chunks: {result.chunks:,} ({result.done:,} stored already, {result.duplicates:,} duplicates)",
    ]
    if dry_run:
        lines.append(f"to encode: {result.tokens:,} tokens, about {decimal(result.bytes)}, in about {duration}")
    else:
        lines.append(f"encoded: {result.tokens:,} tokens, {decimal(result.bytes)}, in {duration}")
    if result.evicted:
        lines.append(f"evicted to keep the store's limit: {result.evicted:,} chunks; raise it with --limit")
    return "\n".join(lines)
