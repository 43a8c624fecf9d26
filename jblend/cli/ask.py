"""`jblend ask`: answer questions over documents."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.cli import options
from jblend.cli.documents import read_documents
from jblend.cli.terminal import show
from jblend.engine import Handle
from jblend.lookup import find_method
from jblend.messages.completion import as_record


def ask(
    question: Annotated[list[str], Option("--question", "-q", help="Repeat it to ask more of the cached documents.")],
    files: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="Text files, each one document.")] = None,
    ids: Annotated[list[str] | None, Option("--id", help="An indexed document, after the files. Repeatable.")] = None,
    store: options.Store = None,
    model: options.Model = options.EVERYDAY_MODEL,
    adapter: options.Adapter = None,
    system: Annotated[str, Option(help="The system prompt.")] = "Answer from the documents.",
    answer_start: options.AnswerStart = "",
    selector: options.Method = "default",
    ratio: options.Ratio = 0.15,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question over text files, or indexed documents."""
    method = find_method(selector, ratio)
    sampling = Sampling(max_tokens, temperature=temperature, seed=seed)
    documents: list[Any] = read_documents(files or [], encoding)
    documents += [{"id": id} for id in ids or []]
    prompts = [
        Prompt(system=system, documents=documents, question=text, answer_start=answer_start) for text in question
    ]
    settings: dict[str, Any] = {"dtype": dtype, "store": store, "max_adapters": 0 if adapter is None else 1}
    engine = Engine.from_pretrained(model, **(settings | options.settings(setting)))
    for prompt in prompts:
        handle = engine.submit(prompt, sampling, method, adapter=adapter)
        characters_printed = _run_to_end(engine, handle, print_text=not as_json)
        completion = handle.result()
        if completion.error:
            raise JblendError(completion.error)
        if as_json:
            show(json.dumps({"version": 1, "question": prompt.question} | as_record(completion, scores=True)))
        else:
            show(completion.text[characters_printed:])


def _run_to_end(engine: Engine, handle: Handle, print_text: bool) -> int:
    """Step until the request ends, maybe printing its text as it comes. Return how many characters were printed."""
    characters_printed = 0
    while not handle.finished:
        # Printing starts a step late, once decoding has compiled, so that no progress line lands inside the answer.
        had_text = bool(handle.text)
        engine.step()
        if had_text and print_text:
            show(handle.text[characters_printed:], end="")
            characters_printed = len(handle.text)
    return characters_printed
