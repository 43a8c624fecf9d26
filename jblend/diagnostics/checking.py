"""Prove on a user's own checkpoint what the tests prove on tiny ones."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jblend import ops
from jblend.config.limits import Limits
from jblend.engine import Engine, InputProcessor
from jblend.messages.completion import Completion
from jblend.messages.request import Sampling
from jblend.model.weights import Model
from jblend.selectors import EPIC, FullPrefill, ProphetKV, Selector
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt
from pallas_kernels.attention import Kernels, ignoring_triton_deprecation
from pallas_kernels.conformance import TOLERANCE, error

MAX_PROMPT_TOKENS = 600
SCORED_TOKENS = 8  # the length of the continuation whose log-probabilities are compared


class Finding(NamedTuple):
    """The result of one check. Its fields are columns in the GPU check's rows."""

    claim: str
    error: float | None  # the largest difference, relative to the largest value of its row; None if skipped
    limit: float

    @property
    def failed(self) -> bool:
        return self.error is not None and not self.error <= self.limit  # NaN fails too


def check_model(engine: Engine) -> Iterator[Finding]:
    """Check recomputation, the placement of cached keys and the attention kernels, each against an exact result."""
    model = engine.info.model
    limit = _error_limit(model)
    prompt = _sample_prompt(engine.input_processor)

    exact = _run_and_read(engine, prompt, FullPrefill())
    all_recomputed = _run_and_read(engine, prompt, ProphetKV(1))
    yield Finding("ratio 1 equals full prefill", error(all_recomputed.logprobs, exact.logprobs), limit)

    none_recomputed = _run_and_read(engine, prompt, ProphetKV(0))
    yield Finding("placed keys equal fresh ones", error(none_recomputed.chunk_keys, exact.chunk_keys), limit)

    kernels = model.kernels.name
    kernel_error = None if kernels == "xla" else _kernel_error(model, engine.input_processor.limits, prompt)
    yield Finding(f"{kernels} attention agrees with XLA's", kernel_error, limit)


def check_crowd(engine: Engine, count: int, longest_chunk: int) -> Finding:
    """Run `count` random requests in one batch and then each alone, and compare their logits and selection scores.

    They differ in length, selector and sampling, and join at different steps. It needs `prefix_cache=False`.
    """
    rng = np.random.default_rng(0)

    def random_ids(length_limit: int) -> list[int]:
        return rng.integers(engine.input_processor.config.vocabulary, size=rng.integers(1, length_limit)).tolist()

    documents = [random_ids(longest_chunk) for _ in range(6)]
    selectors = (DEFAULT_SELECTOR, FullPrefill(), EPIC(0.3))
    requests = []
    for number in range(count):
        prefix = random_ids(20)
        chunks = [documents[index] for index in rng.permutation(len(documents))[:3]]
        prompt = Prompt.from_ids(prefix, chunks, random_ids(20))
        sampling = Sampling(
            3 + number % 4, temperature=number % 2, seed=number, ignore_eos=True, logits=True, presence_penalty=1
        )
        requests.append((prompt, sampling, selectors[number % len(selectors)]))

    handles = []
    for request in requests:
        handles.append(engine.submit(*request))
        engine.step()
    engine.run()
    pairs = zip(handles, requests, strict=True)
    worst = max(_completion_error(handle.completion, engine.generate(*request)) for handle, request in pairs)
    return Finding(f"a crowd of {count} equals its solo runs", worst, _error_limit(engine.info.model))


def _error_limit(model: Model) -> float:
    return 2 * TOLERANCE[model.norm.dtype.name]


def _sample_prompt(processor: InputProcessor) -> TokenPrompt:
    """Return three chunks and a question, of the sample text or else of random ids, that fit in the engine.

    It has no prefix, so that full prefill and ratio 1 take the same steps, and round alike.
    """
    limits = processor.limits
    capacity = min(limits.context, limits.slots_in(limits.pages))
    length = min(MAX_PROMPT_TOKENS, capacity - SCORED_TOKENS)
    if processor.tokenizer:
        ids = processor.tokenize(Prompt(documents=sample.documents()[:4], question=sample.QUESTIONS[0])).ids[:length]
    else:
        ids = tuple(np.random.default_rng(0).integers(processor.config.vocabulary, size=max(length, 1)).tolist())
    *chunks, question = np.split(np.array(ids), [len(ids) * tenths // 10 for tenths in (3, 6, 9)])
    return Prompt.from_ids((), [chunk.tolist() for chunk in chunks], question.tolist())


class _Readout(NamedTuple):
    """What `check_model` compares between two runs of a prompt."""

    logprobs: Float[np.ndarray, "scored_tokens vocabulary"]
    # Of the first layer, since only its keys do not depend on the tokens before them.
    chunk_keys: Float[np.ndarray, "chunk_tokens kv_heads head_dim"]


def _run_and_read(engine: Engine, prompt: TokenPrompt, selector: Selector) -> _Readout:
    """Score a short continuation of the prompt, and read the keys that its chunks have in the pool."""
    request = engine.input_processor.scoring_request(prompt, prompt.ids[:SCORED_TOKENS], selector)
    with engine.inspecting(request) as inspector:
        kv = inspector.kv(range(len(prompt.prefix), len(prompt.ids) - len(prompt.question)))
        return _Readout(inspector.handle.continuation_logprobs()[0], kv[0, 0].copy())  # a view would hold every layer


def _kernel_error(model: Model, limits: Limits, prompt: TokenPrompt) -> float:
    """Compare the model's kernels with XLA's, on one layer's attention and on every layer's importance.

    Each comparison gives both the same inputs, so that no rounding adds up over layers.
    """
    # This pool must fit beside the engine's, so it is no larger than what encoding one chunk takes.
    length = min(len(prompt.ids), limits.slots_in(limits.scratch_pages))
    pool = ops.new_pool(model, limits.pages_for(length), limits.page_size)
    batch = ops.batch(model, pool, ops.Run(prompt.ids[:length], range(length), np.arange(pool.pages), 0))
    model = _with_fixed_routing(model)
    xla_model = replace(model, kernels=Kernels())
    layers = range(model.config.layers)
    second_layer = min(1, len(layers) - 1)  # its queries show the result of the first layer's attention
    with ignoring_triton_deprecation():
        xla_queries, pool = ops.probe(xla_model, pool, batch, layers)
        importance = ops.importance(model, pool, batch, xla_queries, layers)
        xla_importance = ops.importance(xla_model, pool, batch, xla_queries, layers)
        queries, _ = ops.probe(model, pool, batch, (second_layer,))
    return max(error(importance, xla_importance), error(queries[0], xla_queries[second_layer]))


def _with_fixed_routing(model: Model) -> Model:
    """Return the model with a first layer that sends all rows to the same experts, if it has any.

    Where two experts all but tie, rounding would send a row to another in each kernel, and fail a sound one.
    """
    first, *others = model.layers
    return replace(model, layers=(replace(first, router=jax.tree.map(jnp.zeros_like, first.router)), *others))


def _completion_error(batched: Completion | None, alone: Completion) -> float:
    """Return how far two runs of one request differ, in their selection scores and their logits.

    Rounding may tip a close choice of tokens to recompute or to emit, so logits are compared only as far as none did.
    """
    if batched is None or batched.error or batched.logits is None or alone.logits is None:
        return inf
    score_error = error(batched.blend.scores, alone.blend.scores) if alone.blend.recomputed else 0.0
    if batched.blend.recomputed != alone.blend.recomputed:
        return score_error
    common_tokens = int(np.equal(batched.token_ids, alone.token_ids).cumprod().sum())
    rows = common_tokens + 1  # the first token that differs still came from the same context
    return max(score_error, error(batched.logits[:rows], alone.logits[:rows]))
