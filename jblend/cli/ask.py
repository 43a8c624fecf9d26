"""`jblend ask`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.cli import options
from jblend.cli.terminal import show
from jblend.host.files import read_text
from jblend.messages.completion import as_record
from jblend.selectors.named import selector_by_name


def ask(
    question: Annotated[list[str], Option("--question", "-q", help="Repeat it to ask more of the cached documents.")],
    files: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="Text files, each one document.")] = None,
    ids: Annotated[list[str] | None, Option("--id", help="An indexed document, after the files. Repeatable.")] = None,
    store: options.Store = None,
    model: options.Model = options.EVERYDAY_MODEL,
    adapter: options.Adapter = None,
    system: Annotated[str, Option(help="The system prompt.")] = "Answer from the documents.",
    selector: options.Selector = "default",
    ratio: options.Ratio = 0.15,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question over text files, or indexed documents."""
    method = selector_by_name(selector, ratio)
    sampling = Sampling(max_tokens, temperature=temperature, seed=seed)
    documents: list[Any] = [*map(read_text, files or []), *({"id": id} for id in ids or [])]
    prompts = [Prompt(system=system, documents=documents, question=each) for each in question]
    settings = {"dtype": dtype, "store": store, "max_adapters": int(adapter is not None)} | options.settings(setting)
    engine = Engine.from_pretrained(model, **settings)
    for prompt in prompts:
        handle, shown = engine.submit(prompt, sampling, method, adapter=adapter), 0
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
            show(json.dumps({"version": 1, "question": prompt.question} | as_record(done, scores=True)))
        else:
            show(done.text[shown:])
