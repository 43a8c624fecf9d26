"""`jblend demo`: full prefill and blending, side by side."""

import logging
import random
from itertools import groupby
from typing import Annotated

from rich.table import Table
from typer import Option

from jblend import Completion, Engine, Prompt, Sampling, selectors
from jblend.cli import options
from jblend.cli.terminal import printable, show
from jblend.selectors.named import selector_by_name
from jblend.text import sample

log = logging.getLogger(__name__)


def demo(
    model: options.Model = options.SMALL_MODEL,
    question: Annotated[str, Option("--question", "-q", help="About the island of Orrowmere.")] = sample.QUESTIONS[0],
    ratio: options.Ratio = 0.15,
    dtype: options.Dtype = None,
) -> None:
    """Answer over sample documents by full prefill and by blending, and compare."""
    methods = {"full prefill": selectors.FullPrefill(), f"blend, ratio {ratio:g}": selector_by_name("default", ratio)}
    engine = Engine.from_pretrained(model, dtype=dtype, prefix_cache=False)
    documents = sample.documents()
    engine.add_documents(documents)
    warmup_prompt = Prompt(system=sample.SYSTEM, documents=documents, question=question)
    for name, selector in methods.items():
        log.info("warming up: %s", name)
        engine.generate(warmup_prompt, Sampling(max_tokens=2, ignore_eos=True), selector)

    random.Random(0).shuffle(documents)
    prompt = Prompt(system=sample.SYSTEM, documents=documents, question=question)
    log.info("answering, with the documents in a new order")
    sampling = Sampling(max_tokens=48, stop="\n")
    exact, blended = (engine.generate(prompt, sampling, selector) for selector in methods.values())
    assert exact.ttft and blended.ttft

    show(f"{model}: {engine}", f"\nRecomputed words, by document, for: {question}\n")
    show(_recomputed_words(engine, prompt, blended), "Late documents get more: a model attends to what is near.\n")
    answers = Table("", "first token", "tokens computed", "answer", box=None, pad_edge=False)
    for name, completion in zip(methods, (exact, blended), strict=True):
        usage = completion.usage
        computed = f"{usage.computed + usage.recomputed:,} of {usage.prompt_tokens:,}"
        answers.add_row(name, f"{completion.ttft:.3f} s", computed, printable(completion.text.strip()))
    show(answers, f"\nBlending reached the first token {exact.ttft / blended.ttft:.1f} times as fast.")


def _recomputed_words(engine: Engine, prompt: Prompt, completion: Completion) -> Table:
    """Return a table with each document's title, and the runs of its tokens that the blend recomputed."""
    ids = engine.tokenize(prompt).ids
    recomputed = set(completion.blend.recomputed)
    table = Table("document", "tokens", "words", box=None, pad_edge=False)
    for document, (start, stop) in zip(prompt.documents, completion.blend.chunks, strict=True):
        groups = groupby(range(start, stop), key=lambda position: position in recomputed)
        runs = [[ids[position] for position in positions] for is_recomputed, positions in groups if is_recomputed]
        phrases = [" ".join(engine.detokenize(run).split()) for run in runs]
        title = str(document).splitlines()[0]
        table.add_row(title, f"{sum(map(len, runs))} of {stop - start}", " | ".join(filter(None, phrases)))
    return table
