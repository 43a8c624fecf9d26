"""Measure what linked encoding does for an article that is cut every 64 tokens, in mid-sentence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import bm25s

from jblend import Engine, Sampling, TokenPrompt
from jblend.evaluation.metrics import kl
from jblend.evaluation.tasks.task import Task
from jblend.selectors import Calibrated, FullPrefill
from jblend.text.prompt import Source

CHUNK_TOKENS = 64
RETRIEVED_CHUNKS = 5
ORDERS = ("whole article", "best five, in the article's order", "best five, in the retriever's order")


class Case(NamedTuple):
    """One question over some of its article's chunks."""

    order: str
    article: TokenPrompt  # with all the chunks
    chunks: Sequence[int]  # the numbers of those that the prompt has

    def prompt(self, link_tokens: int) -> TokenPrompt:
        """Return the prompt, with each chunk linked to so many tokens before it, as `jblend index` links them."""
        sources = []
        for number in self.chunks:
            earlier = tuple(chain(*self.article.chunks[:number]))
            sources.append(Source(self.article.chunks[number], context=earlier[max(len(earlier) - link_tokens, 0) :]))
        return replace(self.article, chunks=tuple(source.ids for source in sources), sources=tuple(sources))


def cases(engine: Engine, file: str, part: tuple[float, float], questions: int) -> Iterator[Case]:
    """Yield each question in each order. Those of one article come together, so that its chunks stay cached."""
    task = Task(
        file=file, part=part, whole_article=True, chunk_tokens=CHUNK_TOKENS, examples=questions, question_span=False
    )
    for index in sorted(range(len(task.chosen)), key=lambda index: task.chosen[index].source):
        article = task.prompt(index, engine.input_processor)
        best = _retrieve(task.chosen[index].question, [engine.detokenize(ids) for ids in article.chunks])
        for order, chunks in zip(ORDERS, (range(len(article.chunks)), sorted(best), best), strict=True):
            yield Case(order, article, chunks)


def measure(engine: Engine, case: Case, links: Sequence[int], ratios: Sequence[float]) -> dict[tuple[int, float], float]:
    """Return the KL from full prefill along its answer, for each link and ratio."""
    plain = case.prompt(link_tokens=0)
    request = engine.input_processor.make_request(plain, Sampling(16), FullPrefill(), continuations=(None,))
    (full,) = engine.run_requests([request])
    answer = full.result().token_ids
    return {
        (link, ratio): kl(full.continuation_logprobs()[0], engine.score(case.prompt(link), answer, Calibrated(ratio)))
        for link in links
        for ratio in ratios
    }


def _retrieve(question: str, texts: list[str]) -> list[int]:
    retriever = bm25s.BM25()
    retriever.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    query = bm25s.tokenize([question], show_progress=False)
    numbers, _ = retriever.retrieve(query, k=min(RETRIEVED_CHUNKS, len(texts)), show_progress=False)
    return numbers[0].tolist()
