"""Measure what linked encoding does: for an article that is cut in mid-sentence, and for whole paragraphs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import bm25s
import numpy as np

from jblend import Engine, Sampling, TokenPrompt
from jblend.engine.corpus import linked_sources
from jblend.evaluation.comparison import Bootstrap
from jblend.evaluation.metrics import kl
from jblend.evaluation.tasks.task import Task
from jblend.selectors import FullPrefill
from jblend.text.prompt import Source

CHUNK_TOKENS = 64
LINK_TOKENS = 512
RETRIEVED_CHUNKS = 5


class Case(NamedTuple):
    """One question over some chunks."""

    name: str
    prompt: TokenPrompt  # its `sources` have the links


def measure(model: str, squad: Path, questions: int, part: tuple[float, float] = (0.5, 1)) -> Iterator[str]:
    """Yield the lines of the report: the default selector's KL from full prefill, without links and with them."""
    engine = Engine.from_pretrained(model)
    task = Task(file=str(squad), part=part, whole_article=True, examples=questions, question_span=False)
    kls = defaultdict(list)
    for name, linked in _cases(engine, task):
        plain = replace(linked, sources=())
        request = engine.input_processor.make_request(plain, Sampling(16), FullPrefill(), continuations=(None,))
        (full,) = engine.run_requests([request])
        answer = full.result().token_ids
        kls[name].append([kl(full.continuation_logprobs()[0], engine.score(each, answer)) for each in (plain, linked)])
    for name, pairs in kls.items():
        without, with_links = np.array(pairs).T
        times = Bootstrap(len(pairs)).quotient(with_links, without)
        means = f"{without.mean():.4f} unlinked, {with_links.mean():.4f} linked"
        yield f"{name}, {len(pairs)} questions: {means}; {times.value:.2f} times ({times.low:.2f}, {times.high:.2f})"


def _cases(engine: Engine, task: Task) -> Iterator[Case]:
    """Yield each question in each setting. Those of one article come together, so that its chunks stay cached."""
    tokenize = engine.input_processor.tokenize_document
    articles = {example.source: example.documents for example in task.chosen}
    paragraphs = [each for texts in articles.values() for each in linked_sources(map(tokenize, texts), LINK_TOKENS)]
    for index in sorted(range(len(task.chosen)), key=lambda index: task.chosen[index].source):
        question = task.chosen[index].question
        prompt = task.prompt(index, engine.input_processor)
        ids = sum(prompt.chunks, ())
        cuts = linked_sources((ids[at : at + CHUNK_TOKENS] for at in range(0, len(ids), CHUNK_TOKENS)), LINK_TOKENS)
        best = _retrieve(engine, question, cuts)
        settings = {
            "the whole article, cut": cuts,
            "its best cuts, in its order": [cuts[number] for number in sorted(best)],
            "its best cuts, in the retriever's order": [cuts[number] for number in best],
            "the best paragraphs of all articles": [paragraphs[at] for at in _retrieve(engine, question, paragraphs)],
        }
        for name, sources in settings.items():
            yield Case(name, replace(prompt, chunks=tuple(each.ids for each in sources), sources=tuple(sources)))


def _retrieve(engine: Engine, question: str, chunks: Sequence[Source]) -> list[int]:
    """Return the numbers of the best chunks by BM25, best first."""
    retriever = bm25s.BM25()
    texts = [engine.detokenize(chunk.ids) for chunk in chunks]
    retriever.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    query = bm25s.tokenize([question], show_progress=False)
    numbers, _ = retriever.retrieve(query, k=min(RETRIEVED_CHUNKS, len(texts)), show_progress=False)
    return numbers[0].tolist()
