"""One request on its way from submission to completion."""

import math
from collections import defaultdict
from time import perf_counter

import numpy as np

from jblend.plan import Pages
from jblend.request import Blend, Completion, Request, Usage
from jblend.selectors.base import Evidence, select
from jblend.store.memory import Entry
from jblend.tokenizer import TextStream, Tokenizer

NOT_A_NUMBER = "the model's output is NaN; check its weights, and in float16 try another dtype"


class Sequence:
    """`pending` holds the ascending positions still to compute: until the selection is made, only the prefix's."""

    def __init__(
        self, id: int, request: Request, arrival: float, tokenizer: Tokenizer | None, eos: frozenset[int]
    ) -> None:
        prompt = request.prompt
        self.id, self.request, self.arrival = id, request, arrival
        self.pages: Pages = np.zeros(0, np.int32)
        self.held: dict[bytes, Entry] = {}  # cache entries, kept alive until they are placed
        self.placed = not request.chunks
        self.chunk_tokens = len(prompt.ids) - len(prompt.prefix) - len(prompt.question)
        self.tokens = np.zeros(request.slots + 1, np.int32)
        self.tokens[: len(prompt.ids) + len(request.forced)] = prompt.ids + request.forced
        self.pending = np.arange(len(prompt.prefix))
        self.selected: np.ndarray | None = None
        self.scores = np.zeros(self.chunk_tokens)
        self.logprobs: list[float] = []
        self.distributions: list[np.ndarray] = []
        self.stream = TextStream(tokenizer, request.sampling.stop, prompt.ids[-1])
        self.encoded = 0
        self.times: dict[str, float] = defaultdict(float)
        self.ttft: float | None = None
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.cause: Exception | None = None
        self._eos = frozenset() if request.sampling.ignore_eos else eos
        wants_probe = request.chunks and request.layers and prompt.question and request.selector.ratio > 0
        if not wants_probe and not request.encode_only:
            self.choose(np.zeros(len(prompt.ids)))

    @property
    def phase(self) -> str:
        """What its rows in a step are for."""
        if self.ttft is not None:
            return "decode"
        return "recompute" if self.request.chunks and self.selected is not None else "prefill"

    def choose(self, attention: np.ndarray) -> None:
        """Make the selection, given the attention to each position. A selector that fails ends this request alone."""
        request, started = self.request, perf_counter()
        prompt, selected = request.prompt, np.zeros(0, int)
        start, stop, last = len(prompt.prefix), len(prompt.prefix) + self.chunk_tokens, len(prompt.ids) - 1
        if request.chunks and request.selector.ratio > 0:
            sizes = [len(chunk) for chunk in prompt.chunks]
            evidence = Evidence(
                self.tokens[start:stop].copy(),
                np.repeat(np.arange(len(sizes)), sizes),
                np.concatenate([np.arange(size) for size in sizes]),
                attention[start:stop] if request.layers else None,
            )
            try:
                selected, self.scores = select(request.selector, evidence)
            except Exception as error:
                return self.fail(f"the selector {type(request.selector).__name__} failed: {error}", error)
            self.times["select"] += perf_counter() - started
        self.selected = (start + selected)[start + selected < last]  # the last token counts as computed
        computed = np.arange(min(stop, last) if request.chunks else start, last + max(len(request.forced), 1))
        self.pending = np.union1d(self.pending, np.concatenate([self.selected, computed]))

    def append(self, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            return self.fail(NOT_A_NUMBER)
        position = len(self.request.prompt.ids) + len(self.logprobs)
        self.tokens[position], self.pending = token, np.array([position])
        self.logprobs.append(logprob)
        if token not in self._eos:
            self.stream.push(token)
        if token in self._eos or self.stream.stopped:
            self.finish_reason = "stop"
        elif len(self.logprobs) == self.request.sampling.max_tokens:
            self.finish_reason = "length"

    def append_scores(self, distributions: np.ndarray) -> None:
        self.distributions.append(distributions)
        if np.isnan(distributions).any():
            self.fail(NOT_A_NUMBER)
        elif not len(self.pending):
            self.finish_reason = "length"

    def fail(self, error: str, cause: Exception | None = None) -> None:
        self.finish_reason, self.error, self.cause = "error", error, cause

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        prompt = self.request.prompt
        size, recomputed = len(prompt.ids), [] if self.selected is None else self.selected.tolist()
        candidates = self.chunk_tokens - (not prompt.question) if self.request.chunks else 0
        reused, generated = candidates - len(recomputed), self.tokens[size : size + len(self.logprobs)].tolist()
        usage = Usage(size, 0, reused, len(recomputed), size - candidates, self.encoded, len(generated))
        blend = Blend(recomputed, self.scores, list(prompt.chunk_spans), dict(self.times))
        return Completion(
            self.stream.text, generated, list(self.logprobs), self.finish_reason, self.ttft, usage, blend, self.error
        )
