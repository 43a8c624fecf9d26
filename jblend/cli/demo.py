"""`jblend demo`."""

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
    engine, documents = Engine.from_pretrained(model, dtype=dtype, prefix_cache=False), sample.documents()
    prompt = lambda: Prompt(system=sample.SYSTEM, documents=documents, question=question)
    engine.add_documents(documents)
    for name, method in methods.items():
        log.info("warming up: %s", name)
        engine.generate(prompt(), Sampling(2, ignore_eos=True), method)

    random.Random(0).shuffle(documents)
    log.info("answering, with the documents in a new order")
    exact, blend = (engine.generate(prompt(), Sampling(48, stop="\n"), method) for method in methods.values())
    assert exact.ttft and blend.ttft

    show(f"{model}: {engine}", f"\nRecomputed words, by document, for: {question}\n")
    show(_recomputed_words(engine, prompt(), blend), "")
    answers = Table("", "first token", "tokens computed", "answer", box=None, pad_edge=False)
    for name, done in zip(methods, (exact, blend), strict=True):
        computed = f"{done.usage.computed + done.usage.recomputed:,} of {done.usage.prompt_tokens:,}"
        answers.add_row(name, f"{done.ttft:.3f} s", computed, printable(done.text.strip()))
    show(answers, f"\nBlending reached the first token {exact.ttft / blend.ttft:.1f} times as fast.")


def _recomputed_words(engine: Engine, prompt: Prompt, done: Completion) -> Table:
    ids, chosen = engine.tokenize(prompt).ids, set(done.blend.recomputed)
    table = Table("document", "tokens", "words", box=None, pad_edge=False)
    for document, span in zip(map(str, prompt.documents), done.blend.chunks, strict=True):
        runs = [[ids[at] for at in run] for picked, run in groupby(range(*span), chosen.__contains__) if picked]
        words = filter(None, (" ".join(engine.detokenize(run).split()) for run in runs))
        table.add_row(document.splitlines()[0], f"{sum(map(len, runs))} of {span[1] - span[0]}", " | ".join(words))
    return table
