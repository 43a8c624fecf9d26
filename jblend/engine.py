"""The plan, run, commit loop behind a friendly face."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.config import Settings
from jblend.errors import JblendError
from jblend.intake import DEFAULT_SELECTOR, Intake
from jblend.interrupts import uninterrupted
from jblend.preamble import REPEAT, preamble_ids
from jblend.profiles import critical_layers
from jblend.prompt import Prompt, TokenPrompt
from jblend.request import Completion, Request, Sampling
from jblend.scheduler import sequence
from jblend.scheduler.loop import Scheduler
from jblend.selectors import FullPrefill, ProphetKV, QCFuse, Selector
from jblend.store.keys import model_key

if TYPE_CHECKING:
    from jblend.backends.device import DeviceBackend

log = logging.getLogger(__name__)
AnyPrompt = Prompt | TokenPrompt


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Counters since the engine was made, and the state of its pool and chunk cache now."""

    compiles: int = 0
    executable_hits: int = 0
    executable_evictions: int = 0
    iterations: int = 0
    completed: int = 0
    cancelled: int = 0
    failed: int = 0
    preemptions: int = 0
    chunk_hits: int = 0
    chunk_misses: int = 0
    chunk_evictions: int
    chunk_cache_bytes: int
    pages_in_use: int
    pages_free: int


class Handle:
    """A submitted request. It alone holds the result, so the engine keeps nothing once a request has ended."""

    def __init__(self, state: sequence.Sequence) -> None:
        self._state = state

    @property
    def text(self) -> str:
        """The answer so far. It only grows."""
        return self._state.stream.text

    @property
    def completion(self) -> Completion | None:
        """None until the request has ended."""
        return self._state.completion() if self._state.finish_reason else None


class Engine:
    """A model, its KV pool and its chunk cache. Make one with `from_pretrained`, and use it from one thread."""

    def __init__(self, intake: Intake, backend: "DeviceBackend", eos: frozenset[int]) -> None:
        self._intake, self._backend, self._eos = intake, backend, eos
        self._scheduler = Scheduler(intake.limits)
        self._ids = itertools.count()
        self._stepping = False
        self._to_cancel: list[sequence.Sequence] = []

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **settings: Any) -> "Engine":
        """Load a Llama-type model by hub name or folder. docs/api.md lists the settings."""
        chosen = Settings.parse(settings)
        # Imported here, so that `import jblend` does not load jax.
        from jblend.backends.device import DeviceBackend
        from jblend.backends.executables import Executables
        from jblend.backends.runner import Runner
        from jblend.backends.sizing import choose_limits
        from jblend.model.checkpoint import Checkpoint
        from jblend.model.loading import materialize

        checkpoint = Checkpoint.open(model)
        config, tokenizer = checkpoint.config, checkpoint.tokenizer
        preamble = preamble_ids(chosen.preamble, tokenizer)[: config.context - 1]
        instruction = tokenizer.plain(REPEAT)[: config.context // 3] if tokenizer else ()
        errors.in_vocabulary("the preamble", preamble + instruction, config.vocabulary)
        executables = Executables(chosen.compilation_cache)
        loaded, weights = materialize(checkpoint, chosen)
        limits = choose_limits(loaded, chosen, len(preamble), len(instruction))
        key = model_key(weights, config, loaded.norm.dtype.name)
        intake = Intake(config, limits, tokenizer, key, preamble, instruction, critical_layers(config))
        return cls(intake, DeviceBackend(Runner(loaded, limits, executables), preamble, instruction), checkpoint.eos)

    @overload
    def generate(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, selector: Selector | None = None
    ) -> Completion: ...

    @overload
    def generate(
        self, prompt: Sequence[AnyPrompt], sampling: Sampling | None = None, selector: Selector | None = None
    ) -> list[Completion]: ...

    def generate(self, prompt: Any, sampling: Sampling | None = None, selector: Selector | None = None) -> Any:
        """Answer a prompt, or a list of them as one batch and in their order. All are checked before any runs."""
        arrival, many = perf_counter(), isinstance(prompt, Iterable) and not isinstance(prompt, str | dict)
        requests = []
        for index, each in enumerate(prompt if many else [prompt]):
            try:
                requests.append(self._intake.request(each, sampling, selector))
            except JblendError as error:
                raise JblendError(f"prompt {index}: {error}" if many else str(error)) from None
        completions = [state.completion() for state in self._finish(requests, arrival)]
        return completions if many else completions[0]

    def stream(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, selector: Selector | None = None
    ) -> Iterator[str]:
        """The answer's text, piece by piece. Closing the iterator cancels the request."""
        request = self._intake.request(prompt, sampling, selector)

        def pieces() -> Iterator[str]:
            with self._submitted([request], perf_counter()) as (state,):
                sent = 0
                while sent < len(state.stream.text) or not state.finish_reason:
                    if new := state.stream.text[sent:]:
                        sent += len(new)
                        yield new
                    else:
                        self.step()

        return pieces()

    def score(
        self, prompt: AnyPrompt, ids: Sequence[int], selector: Selector | None = None
    ) -> Float[np.ndarray, "ids vocabulary"]:
        """Log-probabilities at each step of the forced continuation `ids`: row i is the distribution of `ids[i]`."""
        request = self._intake.request(prompt, None, selector, errors.token_ids("the continuation", ids))
        if not request.forced:
            return np.zeros((0, self._intake.config.vocabulary), np.float32)
        return np.concatenate(self._finish([request], perf_counter())[0].distributions)

    def add_documents(self, documents: Sequence[str | Sequence[int]], selector: Selector | None = None) -> None:
        """Encode documents (text or token ids) ahead of time, with their digests if `selector` uses them."""
        requests = self._intake.documents(documents, selector)
        self._finish(requests, perf_counter())
        keys = {chunk.key for request in requests for chunk in request.chunks}
        if lost := sum(self._scheduler.cache.peek(key) is None for key in keys):
            log.warning("%d of %d documents did not fit in the cache; raise chunk_cache_bytes", lost, len(keys))

    def tokenize(self, prompt: AnyPrompt) -> TokenPrompt:
        """The ids that the model will see: `prefix`, `chunks` and `question`, and all of them joined as `ids`."""
        return self._intake.tokenize(prompt)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of token ids, without control tokens."""
        return self._intake.detokenize(ids)

    def submit(self, prompt: AnyPrompt, sampling: Sampling | None = None, selector: Selector | None = None) -> Handle:
        """Queue a request for `step` or `run` to work on."""
        arrival = perf_counter()
        return Handle(self._enqueue(self._intake.request(prompt, sampling, selector), arrival))

    def cancel(self, handle: Handle) -> None:
        """End a request now and free what it holds. One that has already ended stays as it is."""
        if not isinstance(handle, Handle):
            raise errors.wrong("the request to cancel", "what submit returned", handle)
        state, scheduler = handle._state, self._scheduler
        if not state.finish_reason and state not in (scheduler.running.get(state.id), scheduler.waiting.get(state.id)):
            raise JblendError("that request was submitted to another engine")
        self._cancel([state])

    def step(self) -> str:
        """One iteration. Returns "progressed", or "complete" when there was nothing to do."""
        if not self._scheduler.waiting and not self._scheduler.running:
            return "complete"
        try:
            self._stepping = True
            plan = self._scheduler.plan()
            result = self._backend.run(plan)
            with uninterrupted():
                self._scheduler.commit(plan, result, perf_counter())
        finally:
            self._stepping = False
            self._cancel([])
        return "progressed"

    def run(self) -> list[Completion]:
        """Step until no request is left. Returns the completions of those that were open, in order of submission."""
        states = sorted((self._scheduler.running | self._scheduler.waiting).items())
        while self.step() != "complete":
            pass
        return [state.completion() for _, state in states]

    def warmup(self, selectors: Sequence[Selector] | None = None, max_tokens: int | None = None) -> None:
        """Compile ahead for `selectors` and for prompts of up to `max_tokens` in flight; by default, for everything."""
        intake, built_in = self._intake, (DEFAULT_SELECTOR, QCFuse(), ProphetKV(), FullPrefill())
        given = built_in if selectors is None else errors.items("selectors", selectors, "selectors")
        blending = [each for each in map(intake.selector, given) if not isinstance(each, FullPrefill)]
        tokens = intake.limits.max_batched_tokens if max_tokens is None else errors.whole("max_tokens", max_tokens, 1)
        probes = sorted({intake.layers(each) for each in blending} - {()})
        self._backend.warmup(tokens, bool(blending), probes, any(map(intake.ranks_tokens, blending)))

    @property
    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            **scheduler.counts,
            **self._backend.runner.executables.counts,
            chunk_evictions=scheduler.cache.evictions,
            chunk_cache_bytes=scheduler.cache.nbytes,
            pages_in_use=sum(len(each.pages) for each in scheduler.running.values()),
            pages_free=len(scheduler.free),
        )

    def __repr__(self) -> str:
        return f"Engine({self._backend.runner})"

    def _enqueue(self, request: Request, arrival: float) -> sequence.Sequence:
        state = sequence.Sequence(next(self._ids), request, arrival, self._intake.tokenizer, self._eos)
        self._scheduler.submit(state)
        return state

    def _cancel(self, states: list[sequence.Sequence]) -> None:
        """A signal handler, or the collector closing a stream, can get here in mid-step; that waits for the commit."""
        self._to_cancel += states
        if self._to_cancel and not self._stepping:
            with uninterrupted():
                while self._to_cancel:
                    self._scheduler.cancel(self._to_cancel.pop())

    def _finish(self, requests: list[Request], arrival: float) -> list[sequence.Sequence]:
        with self._submitted(requests, arrival) as states:
            for state in states:
                while not state.finish_reason:
                    self.step()
        return states

    @contextmanager
    def _submitted(self, requests: list[Request], arrival: float) -> Iterator[list[sequence.Sequence]]:
        """The requests do not outlive the block, however it ends. If one failed, its error is raised."""
        states: list[sequence.Sequence] = []
        try:
            for request in requests:
                with uninterrupted():
                    states.append(self._enqueue(request, arrival))
            yield states
        finally:
            self._cancel(states)
        for index, state in enumerate(states):
            if state.error:
                raise JblendError(f"prompt {index}: {state.error}" if len(states) > 1 else state.error) from state.cause
