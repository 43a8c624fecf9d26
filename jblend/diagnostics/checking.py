"""Prove on a user's own checkpoint what the tests prove on tiny ones."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from jblend import ops
from jblend.engine import Engine, InputProcessor
from jblend.engine.startup import Started
from jblend.messages.completion import Completion
from jblend.messages.request import Sampling
from jblend.scheduler.results import unless_failed
from jblend.scheduler.sequence import Sequence
from jblend.selectors import EPIC, FullPrefill, ProphetKV, Selector
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt
from pallas_kernels.attention import Kernels, ignoring_triton_deprecation
from pallas_kernels.conformance import TOLERANCE, error

TOKENS, SCORED = 600, 8  # of the prompt, at most; and of the answer


class Finding(NamedTuple):
    """`error` is the largest difference, relative to the largest value of its row. None means: nothing to compare."""

    claim: str
    error: float | None
    limit: float

    @property
    def failed(self) -> bool:
        return self.error is not None and not self.error <= self.limit


def check(started: Started) -> Iterator[Finding]:
    processor, runner = replace(started.processors[0], studies=True), started.runner
    prompt, limit = _prompt(processor), 2 * TOLERANCE[runner.model.norm.dtype.name]

    def run(selector: Selector) -> Sequence:
        request = replace(
            processor.make_request(prompt, Sampling(1), selector, (prompt.ids[:SCORED],)), generates=False
        )
        return unless_failed(started.loop.finish([request], started.loop.clock.now()))[0]

    first_keys = lambda ended: next(runner.read(ended.last_pages, np.arange(*ended.span)))[0]
    fresh = first_keys(full := run(FullPrefill()))
    exact, blended = (np.concatenate(each.distributions[0]) for each in (full, run(ProphetKV(1))))
    yield Finding("ratio 1 equals full prefill", error(blended, exact), limit)
    # Only the first layer's keys do not depend on the tokens before them.
    yield Finding("placed keys equal fresh ones", error(first_keys(run(ProphetKV(0))), fresh), limit)
    name = runner.model.kernels.name
    yield Finding(f"{name} attention agrees with XLA's", None if name == "xla" else _kernels(started, prompt), limit)


def check_crowd(started: Started, count: int, longest_chunk: int) -> Finding:
    """Run so many random requests together and then each alone, and compare their logits and their selection scores.

    They differ in length, selector and sampling, and join at different steps. It needs `prefix_cache=False`.
    """
    engine, random = Engine(started.processors[0], started.loop), np.random.default_rng(0)
    ids = lambda most: random.integers(started.processors[0].config.vocabulary, size=random.integers(1, most)).tolist()
    documents = [ids(longest_chunk) for _ in range(6)]
    requests = []
    for number in range(count):
        prompt = Prompt.from_ids(ids(20), [documents[at] for at in random.permutation(6)[:3]], ids(20))
        sampling = Sampling(
            3 + number % 4, temperature=number % 2, seed=number, ignore_eos=True, logits=True, presence_penalty=1
        )
        requests.append((prompt, sampling, (DEFAULT_SELECTOR, FullPrefill(), EPIC(0.3))[number % 3]))
    handles = []
    for request in requests:
        handles.append(engine.submit(*request))
        engine.step()
    engine.run()
    pairs = zip(handles, requests, strict=True)
    worst = max(_difference(handle.completion, engine.generate(*request)) for handle, request in pairs)
    limit = 2 * TOLERANCE[started.runner.model.norm.dtype.name]
    return Finding(f"a crowd of {count} equals its solo runs", worst, limit)


def _difference(crowded: Completion | None, alone: Completion) -> float:
    """Rounding may tip a close choice of tokens to recompute or to emit. Logits are compared as far as none did."""
    if crowded is None or crowded.error or crowded.logits is None or alone.logits is None:
        return inf
    scores = error(crowded.blend.scores, alone.blend.scores) if alone.blend.recomputed else 0.0
    if crowded.blend.recomputed != alone.blend.recomputed:
        return scores
    rows = 1 + int(np.equal(crowded.token_ids, alone.token_ids).cumprod().sum())
    return max(scores, error(crowded.logits[:rows], alone.logits[:rows]))


def _prompt(processor: InputProcessor) -> TokenPrompt:
    """It has no prefix, so that full prefill and ratio 1 take the same steps, and round alike."""
    size = min(TOKENS, min(processor.limits.context, processor.limits.slots_in(processor.limits.pages)) - SCORED)
    if processor.tokenizer:
        ids = processor.tokenize(Prompt(documents=sample.documents()[:4], question=sample.QUESTIONS[0])).ids[:size]
    else:
        ids = tuple(np.random.default_rng(0).integers(processor.config.vocabulary, size=max(size, 1)).tolist())
    *chunks, question = np.split(np.array(ids), [len(ids) * tenths // 10 for tenths in (3, 6, 9)])
    return Prompt.from_ids((), [each.tolist() for each in chunks], question.tolist())


def _kernels(started: Started, prompt: TokenPrompt) -> float:
    """One layer's attention and every layer's importance, each on the same inputs, so that no rounding adds up."""
    runner, ours, limits = started.runner, started.runner.model, started.runner.limits
    count = min(len(prompt.ids), limits.slots_in(limits.scratch_pages))
    rows = ops.Run(prompt.ids[:count], range(count), np.arange(limits.pages_for(count)) + limits.pages, 0)
    batch, layers = ops.batch(ours, runner.pool, rows), range(ours.config.layers)
    with ignoring_triton_deprecation():
        theirs, runner.pool = ops.probe(xla := replace(ours, kernels=Kernels()), runner.pool, batch, layers)
        shares = [ops.importance(each, runner.pool, batch, theirs, layers) for each in (ours, xla)]
        second = min(1, len(layers) - 1)
        queries, runner.pool = ops.probe(ours, runner.pool, batch, (second,))
    return max(error(*shares), error(queries[0], theirs[second]))
