"""`jblend explain`: write a page that compares one or two blends with full prefill."""

import os
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from jblend import Engine, Prompt, Sampling, errors
from jblend.cli import options
from jblend.cli.documents import read_documents
from jblend.cli.terminal import show
from jblend.config.settings import Settings
from jblend.hooks import Method
from jblend.host import files
from jblend.lookup import find_method


class Choice(NamedTuple):
    """A method, as the options give it."""

    name: str
    method: Method
    preamble: str | None = None  # without one, it has the engine's

    @property
    def label(self) -> str:
        label = f"{self.name} at {self.method.selector.ratio:g}"
        return f"{label}, preamble {self.preamble}" if self.preamble else label


def explain(
    documents: Annotated[list[Path], Argument(metavar="FILE...", help="Text files, each one document.")],
    question: Annotated[str, Option("--question", "-q", help="What to ask of them.")],
    model: options.Model = options.EVERYDAY_MODEL,
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("explain.html"),
    system: Annotated[str, Option(help="The system prompt.")] = "Answer from the documents.",
    answer_start: options.AnswerStart = "",
    selector: options.Method = "default",
    ratio: options.Ratio = 0.15,
    against: Annotated[
        str | None, Option(metavar="SELECTOR[,RATIO[,PREAMBLE]]", help="A second method, such as qcfuse,0.5,none.")
    ] = None,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 48,
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Draw one or two blends beside full prefill, as an HTML page."""
    from jblend.evaluation.explain import Contender, render_explanation  # loads matplotlib

    if output.suffix.lower() not in (".html", ".htm") or not os.access(output.parent, os.W_OK):
        raise errors.invalid_value("--output", "an .html file in a folder that can be written to", str(output))
    if os.path.realpath(output) in map(os.path.realpath, documents):
        raise errors.invalid_value("--output", "another file than the documents", str(output))
    choices = [Choice(selector, find_method(selector, ratio))]
    if against is not None:
        with errors.prefixed("--against"):
            choices.append(_parse_method(against, ratio))
    sampling = Sampling(max_tokens)
    texts = read_documents(documents, encoding)
    prompt = Prompt(system=system, documents=texts, question=question, answer_start=answer_start)
    settings = Settings.parse({"dtype": dtype, "prefix_cache": False} | options.settings(setting))
    preambles = [choice.preamble or settings.preamble for choice in choices]
    engine = Engine.from_settings(model, settings, preambles=preambles)
    contenders = [
        Contender(choice.label, choice.method, engine.input_processor.with_preamble(preamble))
        for choice, preamble in zip(choices, preambles, strict=True)
    ]
    page = render_explanation(engine, model, prompt, sampling, contenders)
    with files.writing(output) as file:
        file.write(page)
    show(f"The page is {output}")


def _parse_method(spelling: str, default_ratio: float) -> Choice:
    """Read SELECTOR[,RATIO[,PREAMBLE]]. The file of a selector of the user's own may have commas in its name."""
    file_name, colon, rest = spelling.rpartition(":")
    name, *parts = (part.strip() for part in rest.split(","))
    if len(parts) > 2:
        raise errors.invalid_value("it", "SELECTOR[,RATIO[,PREAMBLE]], such as qcfuse,0.5,none", spelling)
    try:
        ratio = float(parts[0]) if parts else default_ratio
    except ValueError:
        raise errors.invalid_value("its ratio", "a number", parts[0]) from None
    preamble = parts[1] if len(parts) == 2 else None
    Settings.parse({"preamble": preamble})  # to refuse a bad one before the model takes its time to load
    name = file_name + colon + name
    return Choice(name, find_method(name, ratio), preamble)
