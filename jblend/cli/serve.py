"""`jblend serve`: start the OpenAI-compatible server."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import quiet, show

API_KEY_VARIABLE = "JBLEND_API_KEY"
API_KEY_HELP = f"Clients must send it. {API_KEY_VARIABLE} keeps it out of `ps`."


def serve(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    store: options.Store = None,
    config: Annotated[Path | None, Option(help="TOML or JSON: limits, adapters and the engine's settings.")] = None,
    api_key: Annotated[str | None, Option(help=API_KEY_HELP)] = None,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A LoRA adapter, which requests choose as their model.")
    ] = None,
    separator: Annotated[str | None, Option(help="A text that marks off documents inside a prompt.")] = None,
    allow_selector: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat it to warm up these selectors, and refuse all others.")
    ] = None,
    warmup: Annotated[bool, Option(help="Compile before the first request.")] = True,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    detect_documents: Annotated[
        bool | None, Option(help="Find the store's indexed text in plain prompts, and blend it.", show_default=False)
    ] = None,
    generation_config: Annotated[
        str | None, Option(metavar="auto|PATH", help="Take sampling defaults from the model's own, or from this one.")
    ] = None,
    document_writes: Annotated[
        bool | None, Option(help="Let clients post and delete documents, and add KV to the store. On by default.")
    ] = None,
) -> None:
    """Serve the OpenAI API, with documents that blend."""
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        if not find_spec(package):
            raise JblendError(f"the server needs {package}; install jblend with its extra, as pip install '.[server]'")
    from jblend.server.launcher import run_server
    from jblend.server.options import read_options

    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE)
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise JblendError("the API key must be one or more ASCII characters, with no spaces")
    flags = {"dtype": dtype, "store": store, "detect_documents": detect_documents}
    settings = {name: value for name, value in flags.items() if value is not None}
    overrides: dict[str, Any] = {
        "adapters": _parse_adapters(adapter or []),
        "separator": separator,
        "generation_config": generation_config,
        "document_writes": document_writes,
        "selectors": allow_selector or None,
        "engine": settings | options.settings(setting),
        "warmup": None if warmup else [],
    }
    server_options = read_options(model, config, overrides)

    def announce(url: str) -> None:
        show(f"serving {server_options.name} at {url}/v1")

    with quiet("jblend.backends.chunks"):
        run_server(model, server_options, host, port, api_key, on_listening=announce)


def _parse_adapters(assignments: list[str]) -> dict[str, str]:
    paths_by_name: dict[str, str] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path or name in paths_by_name:
            raise errors.invalid_value("--adapter", "NAME=PATH, with a name of its own", assignment)
        paths_by_name[name] = path
    return paths_by_name
