"""Time the examples' own LangChain and LlamaIndex pipelines against real servers.

The prefix cache is off in every server, so that no prompt gains from an earlier one. Each question is asked twice:
first to compile, and then against the clock.
"""

import runpy
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.model.checkpoint import Checkpoint
from jblend.text.tokenizer import Tokenizer
from scripts.benchmarks.server_process import Server, launched

EXAMPLES = Path(__file__).parents[2] / "examples"
BASELINE = "detection off"
COMMON_FLAGS = ["--no-warmup", "--set", "prefix_cache=false"]
SERVER_FLAGS = {
    BASELINE: [],
    "detection on, KV in memory": ["--detect-documents"],
    "detection on, KV read from the store": ["--detect-documents", "--set", "chunk_cache_bytes=0"],
}
QUESTION_WORDS = 12
MAX_PASSAGES = 64


class Pipeline(NamedTuple):
    """An example's retriever, and the chain or query engine around it."""

    retrieve: Callable[[str], list[str]]  # from a question to its passages' texts
    connect: Callable[
        [str, str], Callable[[str], Any]
    ]  # from a base URL and a model to a function that asks for a token


class Measurement(NamedTuple):
    """What one server did for all the questions of one pipeline."""

    seconds: float  # to the first token, retrieval and the framework included; the median
    found_tokens: float
    encoded_tokens: float  # in the warm-up too


def langchain_pipeline(folder: Path, top: int) -> Pipeline:
    example = runpy.run_path(str(EXAMPLES / "langchain_rag.py"))
    retriever = example["make_retriever"](folder, top)
    return Pipeline(
        retrieve=lambda question: [passage.page_content for passage in retriever.invoke(question)],
        connect=lambda url, model: example["make_chain"](retriever, url, model, max_tokens=1).invoke,
    )


def llamaindex_pipeline(folder: Path, top: int) -> Pipeline:
    example = runpy.run_path(str(EXAMPLES / "llamaindex_rag.py"))
    retriever = example["make_retriever"](folder, top)
    return Pipeline(
        retrieve=lambda question: [node.text for node in retriever.retrieve(question)],
        connect=lambda url, model: example["make_query_engine"](retriever, url, model, max_tokens=1).query,
    )


FRAMEWORKS = {"LangChain": langchain_pipeline, "LlamaIndex": llamaindex_pipeline}


def compare(folder: Path, model: str, store: Path | None, question_count: int, passage_tokens: int) -> Iterator[str]:
    """Index the folder, and yield lines on each framework against each of `SERVER_FLAGS`."""
    questions = make_questions(folder, errors.require_int("--questions", question_count, 1))
    tokenizer = Tokenizer(Checkpoint.open(model).folder)
    pipelines = {}
    retrieved_tokens = {}
    for name, make_pipeline in FRAMEWORKS.items():
        ranked = make_pipeline(folder, MAX_PASSAGES)
        lengths = [[len(tokenizer.plain(text)) for text in ranked.retrieve(question)] for question in questions]
        top = _nearest_top(lengths, passage_tokens)
        pipelines[name] = make_pipeline(folder, top)
        texts = [text for question in questions for text in pipelines[name].retrieve(question)]
        retrieved_tokens[name] = sum(len(tokenizer.plain(text)) for text in texts)
        yield f"{name}: {top} passages a question, with {retrieved_tokens[name] / len(questions):,.0f} tokens in all"

    with TemporaryDirectory() as scratch, ExitStack() as stack:
        store = store or Path(scratch, "store")
        _index(folder, model, store)
        servers = {
            label: stack.enter_context(launched(model, "--store", store, *COMMON_FLAGS, *flags))
            for label, flags in SERVER_FLAGS.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        for name, pipeline in pipelines.items():
            results = _measure(servers, pipeline, questions)
            for label, result in results.items():
                yield (
                    f"{name}, {label}: {result.seconds:.2f} s ({results[BASELINE].seconds / result.seconds:.1f}x), "
                    f"with {result.found_tokens / retrieved_tokens[name]:.0%} of the retrieved tokens found "
                    f"and {result.encoded_tokens:,.0f} encoded"
                )


def make_questions(folder: Path, count: int) -> list[str]:
    """Ask about runs of words that are spread evenly over the folder's text."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".txt", ".md"))
    words = [word for path in paths for word in path.read_text("utf-8").split()]
    if len(words) < count * QUESTION_WORDS:
        raise JblendError(f"{folder} has too little text in .txt and .md files for {count} questions")
    starts = [number * len(words) // count for number in range(count)]
    return [f'What is said about "{" ".join(words[start : start + QUESTION_WORDS])}"?' for start in starts]


def _nearest_top(lengths: list[list[int]], tokens: int) -> int:
    """Return how many passages come nearest to `tokens` on average. `lengths` has each question's, best first."""
    return min(range(1, MAX_PASSAGES + 1), key=lambda top: abs(mean(sum(row[:top]) for row in lengths) - tokens))


def _index(folder: Path, model: str, store: Path) -> None:
    """Index in a process of its own, whose memory is free again before the servers start."""
    arguments = ["index", str(folder), "--store", str(store), "--model", model, "--no-digests"]
    if subprocess.run([sys.executable, "-m", "jblend", *arguments]).returncode:
        raise JblendError(f"{folder} could not be indexed")


def _measure(servers: dict[str, Server], pipeline: Pipeline, questions: list[str]) -> dict[str, Measurement]:
    """Have the servers take turns at each question, so that a change in the machine's speed hits all alike."""
    clients = {
        label: pipeline.connect(server.url, server.call("/v1/models")[1]["data"][0]["id"])
        for label, server in servers.items()
    }

    def ask_all() -> dict[str, list[float]]:
        seconds = defaultdict(list)
        for question, label in product(questions, servers):
            started = perf_counter()
            clients[label](question)
            seconds[label].append(perf_counter() - started)
        return seconds

    at_start = {label: server.metrics() for label, server in servers.items()}
    ask_all()
    after_warmup = {label: server.metrics() for label, server in servers.items()}
    measurements = {}
    for label, seconds in ask_all().items():
        at_end = servers[label].metrics()
        if at_end["completed_total"] - after_warmup[label]["completed_total"] > len(questions):
            raise JblendError("a question took several requests, as its passages did not fit in one; lower --tokens")
        measurements[label] = Measurement(
            seconds=median(seconds),
            found_tokens=at_end["placed_tokens_total"] - after_warmup[label]["placed_tokens_total"],
            encoded_tokens=at_end["encoded_tokens_total"] - at_start[label]["encoded_tokens_total"],
        )
    return measurements
