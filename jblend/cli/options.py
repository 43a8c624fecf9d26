"""Options that several commands share."""

from typing import Annotated

from typer import Option

SMALL_MODEL, EVERYDAY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[str, Option("--model", "-m", help="A hub name or a folder.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. By default float32 on a CPU, else bfloat16.")]
Ratio = Annotated[float, Option(help="The share of document tokens to recompute. 1 is exact.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
