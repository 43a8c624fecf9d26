"""Options that several commands share."""

import json
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from jblend import errors
from jblend.selectors.named import BUILT_IN_SELECTORS

SMALL_MODEL, EVERYDAY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[str, Option("--model", "-m", help="A hub name or a folder.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. By default float32 on a CPU, else bfloat16.")]
Ratio = Annotated[float, Option(help="The share of document tokens to recompute. 1 is exact.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Selector = Annotated[
    str, Option(help=f"Who picks the tokens to recompute: {', '.join(BUILT_IN_SELECTORS)} (full prefill).")
]
Store = Annotated[str | None, Option(help="A folder or an fsspec URL that keeps encoded documents between runs.")]
Adapter = Annotated[str | None, Option(help="A LoRA adapter's hub name or folder.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="A setting of the engine, such as pages=500.")
]


def settings(given: list[str] | None) -> dict[str, Any]:
    """A value is JSON if it reads as that, and otherwise a word."""
    found: dict[str, Any] = {}
    for each in given or ():
        name, equals, value = each.partition("=")
        if not equals:
            raise errors.invalid_value("--set", "NAME=VALUE", each)
        found[name] = {"True": True, "False": False}.get(value, value)
        with suppress(ValueError):
            found[name] = json.loads(value)
    return found
