"""Compare a model's shipped profile with another, on the same questions: the KL, the first token and encoding.

python -m scripts.benchmarks.profiles data/xquad.en.json --chunks 6 --against mine.json
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from uuid import uuid4

import numpy as np

from jblend import Engine, Sampling
from jblend.cli.options import SMALL_MODEL
from jblend.engine import InputProcessor, raise_first_error
from jblend.evaluation.comparison import Bootstrap
from jblend.evaluation.metrics import kl
from jblend.evaluation.tasks.task import Task
from jblend.profiles import load_profile
from jblend.selectors import Calibrated, FullPrefill

ANSWER = Sampling(16, stop='"')
TIMED_RATIO = 0.15


def compare(model: str, against: Path, task: Task, ratios: Sequence[float], timed: int) -> Iterator[str]:
    """Yield a line for each ratio, with the default selector's KL from full prefill under both profiles."""
    engine = Engine.from_pretrained(model, prefix_cache=False)
    shipped = engine.input_processor
    processors = (shipped.with_profile(load_profile(against, shipped.config, engine.info.weights_hash)), shipped)
    kls = []  # [questions, ratios, profiles]
    seconds = []  # [timed questions, profiles]
    encoding_seconds = []  # the same
    for index in range(len(task.chosen)):
        prompt = task.prompt(index, shipped)
        (full,) = engine.run_requests([shipped.make_request(prompt, ANSWER, FullPrefill(), continuations=(None,))])
        answer = full.result().token_ids
        blends = engine.run_requests(
            [each.scoring_request(prompt, answer, Calibrated(ratio)) for ratio in ratios for each in processors]
        )
        raise_first_error(blends)
        kls.append([kl(full.continuation_logprobs()[0], blend.continuation_logprobs()[0]) for blend in blends])
        if index < timed:
            requests = [each.make_request(prompt, Sampling(1), Calibrated(TIMED_RATIO)) for each in processors] * 4
            ttfts = [engine.run_requests([request])[0].result().ttft for request in requests]
            seconds.append(np.array(ttfts).reshape(-1, 2).min(0))
            encodings = [_seconds_to_encode(engine, each, prompt.chunks) for each in processors * 3]
            encoding_seconds.append(np.array(encodings).reshape(-1, 2).min(0))

    for ratio, (other, ours) in zip(ratios, np.reshape(kls, (len(kls), -1, 2)).transpose(1, 2, 0), strict=True):
        times = Bootstrap(len(kls)).quotient(ours, other)
        means = f"{other.mean():.4f} with the other profile, {ours.mean():.4f} with the shipped one"
        multiple = f"{times.value:.2f} times ({times.low:.2f}, {times.high:.2f})"
        yield f"ratio {ratio}, {len(kls)} questions: {means}; {multiple}"
    if seconds:
        yield f"first token at {TIMED_RATIO}: {median(ours / other for other, ours in seconds):.3f} times as long"
        yield f"encoding: {median(ours / other for other, ours in encoding_seconds):.3f} times as long"


def _seconds_to_encode(engine: Engine, processor: InputProcessor, chunks: Sequence[Sequence[int]]) -> float:
    requests = processor.document_requests(chunks, None, salt=uuid4().hex)  # under a new salt, all miss
    started = perf_counter()
    raise_first_error(engine.run_requests(requests))
    return perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="a task file")
    parser.add_argument("--against", type=Path, required=True, help="the other profile")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--part", type=float, nargs=2, default=(0.5, 1))
    parser.add_argument("--questions", type=int, default=60)
    parser.add_argument("--chunks", type=int, help="passages in a prompt; by default those of the question's record")
    parser.add_argument("--ratios", type=float, nargs="+", default=(0.05, 0.15))
    parser.add_argument(
        "--timed", type=int, default=0, help="time the first token and the encoding of so many questions"
    )
    given = parser.parse_args()
    task = Task(file=given.file, part=given.part, examples=given.questions, chunks=given.chunks, question_span=False)
    print(*compare(given.model, given.against, task, given.ratios, given.timed), sep="\n")
