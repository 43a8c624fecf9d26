"""Command-line options that several commands share, as annotations for typer."""

import json
from typing import Annotated, Any

from typer import Option

from jblend import errors
from jblend.selectors.named import BUILT_IN_SELECTORS

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the demo and for benchmarks
EVERYDAY_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[str, Option("--model", "-m", help="A hub name or a folder.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. By default float32 on a CPU, else bfloat16.")]
Ratio = Annotated[float, Option(help="The share of document tokens to recompute. 1 is exact.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Selector = Annotated[
    str, Option(help=f"Who picks the tokens to recompute: {', '.join(BUILT_IN_SELECTORS)} (full prefill).")
]
Method = Annotated[
    str,
    Option(help=f"{', '.join(BUILT_IN_SELECTORS)}, ape, your own as FILE.py:NAME, or a trained FILE.safetensors."),
]
Store = Annotated[str | None, Option(help="A folder or an fsspec URL that keeps encoded documents between runs.")]
Adapter = Annotated[str | None, Option(help="A LoRA adapter's hub name or folder.")]
Encoding = Annotated[str | None, Option(help="Of all the files, such as cp1252. By default UTF-8, -16 or -32.")]
AnswerStart = Annotated[str, Option(help="Opens the assistant's turn.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="A setting of the engine, such as pages=500.")
]


def settings(assignments: list[str] | None, flag: str = "--set") -> dict[str, Any]:
    """Parse each `--set NAME=VALUE`. A value is read as JSON, or as True or False, or else stays a string."""
    values: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals_sign, text = assignment.partition("=")
        if not equals_sign:
            raise errors.invalid_value(flag, "NAME=VALUE", assignment)
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = {"True": True, "False": False}.get(text, text)
    return values
