"""`jblend explain`: write a page that compares one blend with full prefill."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jblend import Engine, Prompt, Sampling, errors
from jblend.cli import options
from jblend.cli.documents import read_documents
from jblend.cli.terminal import show
from jblend.config.settings import Settings
from jblend.host import files


def explain(
    documents: Annotated[list[Path], Argument(metavar="FILE...", help="Text files, each one document.")],
    question: Annotated[str, Option("--question", "-q", help="What to ask of them.")],
    model: options.Model = options.EVERYDAY_MODEL,
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("explain.html"),
    system: Annotated[str, Option(help="The system prompt.")] = "Answer from the documents.",
    answer_start: options.AnswerStart = "",
    selector: Annotated[str, Option(help="A built-in one, or your own as FILE.py:CLASS.")] = "default",
    ratio: options.Ratio = 0.15,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 48,
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Draw one blend beside full prefill, as an HTML page."""
    from jblend.evaluation.explain import render_explanation  # loads matplotlib
    from jblend.evaluation.methods import find_selector

    if output.suffix.lower() not in (".html", ".htm") or not os.access(output.parent, os.W_OK):
        raise errors.invalid_value("--output", "an .html file in a folder that can be written to", str(output))
    if os.path.realpath(output) in map(os.path.realpath, documents):
        raise errors.invalid_value("--output", "another file than the documents", str(output))
    chosen_selector = find_selector(selector, options={}, resolve_path=Path, ratio=ratio)
    sampling = Sampling(max_tokens)
    texts = read_documents(documents, encoding)
    prompt = Prompt(system=system, documents=texts, question=question, answer_start=answer_start)
    settings = Settings.parse({"dtype": dtype, "prefix_cache": False} | options.settings(setting))
    page = render_explanation(Engine.from_settings(model, settings), model, prompt, sampling, chosen_selector)
    with files.writing(output) as file:
        file.write(page)
    show(f"The page is {output}")
