"""`jblend serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jblend import JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.server.options import read_options

KEY = "JBLEND_API_KEY"


def serve(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    store: options.Store = None,
    config: Annotated[Path | None, Option(help="TOML or JSON: limits, adapters and the engine's settings.")] = None,
    api_key: Annotated[str | None, Option(help=f"Clients must send it. {KEY} keeps it out of `ps`.")] = None,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A LoRA adapter, which requests choose as their model.")
    ] = None,
    separator: Annotated[str | None, Option(help="A text that marks off documents inside a prompt.")] = None,
    warmup: Annotated[bool, Option(help="Compile before the first request.")] = True,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Serve the OpenAI API, with documents that blend."""
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
        raise JblendError(f"the server needs {missing[0]}; install jblend with its extra, as pip install '.[server]'")
    from jblend.server import running

    key = os.environ.get(KEY) if api_key is None else api_key
    if key is not None and not (key and all("!" <= each <= "~" for each in key)):
        raise JblendError("the API key must be one or more ASCII characters, with no spaces")
    adapters: dict[str, str] = {}
    for each in adapter or ():
        name, _, path = each.partition("=")
        if not name or not path or name in adapters:
            raise errors.invalid_value("--adapter", "NAME=PATH, with a name of its own", each)
        adapters[name] = path
    engine = {name: value for name, value in (("dtype", dtype), ("store", store)) if value is not None}
    given = {"adapters": adapters, "separator": separator, "engine": engine | options.settings(setting)}
    chosen = read_options(model, config, given | {"warmup": None if warmup else ()})
    with quiet("jblend.backends.chunks"):
        running.serve(model, chosen, host, port, key, lambda url: show(f"serving {chosen.name} at {url}/v1"))
