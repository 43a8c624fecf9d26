"""`jblend ask`."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jblend import Engine, JblendError, Prompt, Sampling, selectors
from jblend.cli import options
from jblend.cli.files import read_text
from jblend.cli.terminal import show


class Method(StrEnum):
    default = "default"
    qcfuse = "qcfuse"
    prophetkv = "prophetkv"
    full = "full"


def ask(
    question: Annotated[list[str], Option("--question", "-q", help="Repeat it to ask more of the cached documents.")],
    files: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="Text files, each one document.")] = None,
    model: options.Model = options.EVERYDAY_MODEL,
    system: Annotated[str, Option(help="The system prompt.")] = "Answer from the documents.",
    selector: Annotated[
        Method, Option(help="Who picks the tokens to recompute; full is full prefill.")
    ] = Method.default,
    ratio: options.Ratio = 0.15,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question over text files."""
    method = {
        Method.default: selectors.QCFuse(ratio, digest=1.0),
        Method.qcfuse: selectors.QCFuse(ratio),
        Method.prophetkv: selectors.ProphetKV(ratio),
        Method.full: selectors.FullPrefill(),
    }[selector]
    sampling, documents = Sampling(max_tokens, temperature=temperature, seed=seed), list(map(read_text, files or []))
    prompts = [Prompt(system=system, documents=documents, question=each) for each in question]
    engine = Engine.from_pretrained(model, dtype=dtype)
    for prompt in prompts:
        handle, shown = engine.submit(prompt, sampling, method), 0
        # Printing starts once decoding has compiled, so that no progress line lands inside the answer.
        while (done := handle.completion) is None:
            started = bool(handle.text)
            engine.step()
            if started and not as_json:
                show(handle.text[shown:], end="")
                shown = len(handle.text)
        if done.error:
            raise JblendError(done.error)
        if as_json:
            record = asdict(done)
            record["blend"]["scores"] = done.blend.scores.tolist()
            show(json.dumps({"version": 1, "question": prompt.question} | record))
        else:
            show(done.text[shown:])
