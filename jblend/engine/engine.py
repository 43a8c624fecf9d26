"""The plan, run, commit loop behind a friendly face."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.config.settings import Settings
from jblend.engine.input_processor import InputProcessor
from jblend.engine.startup import start
from jblend.errors import JblendError
from jblend.host import files
from jblend.messages.completion import Completion
from jblend.messages.plan import Warmup
from jblend.messages.request import Request, Sampling
from jblend.scheduler import sequence
from jblend.scheduler.loop import Loop
from jblend.scheduler.results import completion, unless_failed
from jblend.scheduler.stats import Stats, stats
from jblend.scheduler.trace import Trace
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import BUILT_IN_SELECTORS
from jblend.text.prompt import Prompt, TokenPrompt

if TYPE_CHECKING:
    from jblend.engine.indexing.indexer import Indexed
    from jblend.engine.indexing.sources import Paths
    from jblend.store.folder import Folder

log = logging.getLogger(__name__)
AnyPrompt = Prompt | TokenPrompt
Name = str | os.PathLike[str]  # on the hub, or of a folder


class Handle:
    """A submitted request. It alone holds the result, so the engine keeps nothing once a request has ended."""

    def __init__(self, state: sequence.Sequence) -> None:
        self._state = state

    @property
    def text(self) -> str:
        """The answer so far. It only grows."""
        return self._state.text

    @property
    def completion(self) -> Completion | None:
        """None until the request has ended."""
        return completion(self._state) if self._state.finish_reason else None


class Engine:
    """A model, its KV pool and its chunk cache. Make one with `from_pretrained`, and use it from one thread."""

    def __init__(self, processor: InputProcessor, loop: Loop) -> None:
        self._processor, self._loop = processor, loop

    @classmethod
    def from_pretrained(cls, model: Name, **settings: Any) -> "Engine":
        """Load a model by hub name or folder. docs/api.md lists the settings."""
        started = start(model, Settings.parse(settings))
        return cls(started.processors[0], started.loop)

    @overload
    def generate(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, selector: Selector | None = None,
        *, adapter: Name | None = None,
    ) -> Completion: ...  # fmt: skip

    @overload
    def generate(
        self, prompt: Sequence[AnyPrompt], sampling: Sampling | None = None, selector: Selector | None = None,
        *, adapter: Name | Sequence[Name | None] | None = None,
    ) -> list[Completion]: ...  # fmt: skip

    def generate(
        self, prompt: Any, sampling: Sampling | None = None, selector: Selector | None = None, *, adapter: Any = None
    ) -> Any:
        """Answer a prompt, or a list of them as one batch and in their order. All are checked before any runs.

        A list of prompts takes one adapter for all, or a list with one or None for each.
        """
        arrival, many = self.now, isinstance(prompt, Iterable) and not isinstance(prompt, str | dict)
        prompts, requests = list(prompt) if many else [prompt], []
        adapters = adapter if many and isinstance(adapter, list | tuple) else [adapter] * len(prompts)
        if len(adapters) != len(prompts):
            raise JblendError(f"there are {len(prompts)} prompts and {len(adapters)} adapters")
        for index, (each, name) in enumerate(zip(prompts, adapters, strict=True)):
            with errors.prefixed(f"prompt {index}") if many else nullcontext():
                requests.append(self._processor.with_adapter(name).request(each, sampling, selector))
        completions = [completion(state) for state in self._finish(requests, arrival)]
        return completions if many else completions[0]

    def stream(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        selector: Selector | None = None,
        *,
        adapter: Name | None = None,
    ) -> Iterator[str]:
        """The answer's text, piece by piece. Closing the iterator cancels the request."""
        request = self._processor.with_adapter(adapter).request(prompt, sampling, selector)
        if request.sampling.beams == 1 < request.branches:
            raise JblendError("a stream holds one answer; for several samples use generate or submit")

        def pieces() -> Iterator[str]:
            with self._loop.submitted([request], self.now) as (state,):
                sent = 0
                while (new := state.text[sent:]) or not state.finish_reason:
                    if new:
                        sent += len(new)
                        yield new
                    else:
                        self.step()
            unless_failed([state])

        return pieces()

    def score(
        self, prompt: AnyPrompt, ids: Sequence[int], selector: Selector | None = None, *, adapter: Name | None = None
    ) -> Float[np.ndarray, "ids vocabulary"]:
        """Log-probabilities at each step of the forced continuation `ids`: row i is the distribution of `ids[i]`."""
        forced = errors.require_token_ids("the continuation", ids)
        request = self._processor.with_adapter(adapter).request(prompt, Sampling(1), selector, (forced,))
        if not forced:
            return np.zeros((0, self._processor.config.vocabulary), np.float32)
        return np.concatenate(self._finish([replace(request, generates=False)], self.now)[0].distributions[0])

    def add_documents(
        self,
        documents: Sequence[str | Mapping[str, str] | Sequence[int]],
        selector: Selector | None = None,
        *,
        cache_salt: str = "",
        adapter: Name | None = None,
    ) -> None:
        """Encode or load documents (as in a prompt, or token ids) now, with digests if `selector` uses them."""
        requests = self._processor.with_adapter(adapter).documents(documents, selector, cache_salt)
        self._finish(requests, self.now)
        keys = {key for request in requests for key in request.chunk_keys}
        if self._loop.loader:
            self.flush()
        elif lost := sum(key not in self._loop.state.cache for key in keys):
            log.warning("%d of %d documents did not fit in the cache; raise chunk_cache_bytes", lost, len(keys))

    def index(self, paths: "Paths", *, adapter: Name | None = None, **options: Any) -> "Indexed":
        """Split files and folders into chunks, and encode those into the store. docs/store.md lists the options."""
        from jblend.engine.indexing.indexer import Indexer, Options

        processor = self._processor.with_adapter(adapter)
        return Indexer(processor, self._loop, self._folder, errors.build(Options, "index", options)).run(paths)

    def passages(self) -> Iterator[tuple[str, str]]:
        """The id and the text of every indexed chunk, for a retriever."""
        from jblend.store.documents import Documents

        with files.reporting_errors("read the store", folder := self._folder):
            for document in Documents(folder):
                yield from document.passages

    def remove_documents(self, ids: Sequence[str]) -> None:
        """Delete indexed documents and their KV from the store, host memory and the device."""
        from jblend.store import upkeep

        names = [errors.require_text("an id", each) for each in errors.require_list("ids", ids, "strings")]
        with files.reporting_errors("change the store", folder := self._folder):
            assert self._loop.loader is not None
            self._loop.loader.tiers.wait()
            self._loop.loader.forget(self._loop.state, upkeep.remove(folder, names))

    def flush(self) -> None:
        """Wait until all that was encoded is in the store. Raises if a write has failed since the last call."""
        if self._loop.loader:
            self._loop.loader.tiers.flush()

    def tokenize(self, prompt: AnyPrompt) -> TokenPrompt:
        """The ids that the model will see: `prefix`, `chunks` and `question`, and all of them joined as `ids`."""
        return self._processor.tokenize(prompt)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of token ids, without control tokens."""
        return self._processor.detokenize(ids)

    def submit(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        selector: Selector | None = None,
        *,
        arrival: float | None = None,
        adapter: Name | None = None,
    ) -> Handle:
        """Queue a request for `step` or `run` to work on, from `arrival` on the clock of `now`; by default, at once."""
        if arrival is not None and self._loop.spans_hosts:
            raise JblendError("an engine over several hosts takes no arrival times, since their clocks differ")
        arrival = self.now if arrival is None else errors.require_finite("arrival", arrival)
        state = self._loop.sequence(self._processor.with_adapter(adapter).request(prompt, sampling, selector), arrival)
        self._loop.submit(state)
        return Handle(state)

    def cancel(self, handle: Handle) -> None:
        """End a request now and free what it holds. One that has already ended stays as it is."""
        if not isinstance(handle, Handle):
            raise errors.invalid_value("the request to cancel", "what submit returned", handle)
        state = handle._state
        if not state.finish_reason and self._loop.state.open.get(state.id) is not state:
            raise JblendError("that request was submitted to another engine")
        self._loop.cancel([state])

    def step(self) -> str:
        """One iteration, or a wait for the next arrival: "progressed", "stalled", or "complete" if nothing is left.

        A stalled step computed nothing, and only paused requests to make room for the next one.
        """
        return self._loop.step()

    def run(self) -> list[Completion]:
        """Step until no request is left. Returns the completions of those that were open, in order of submission."""
        states = [each for each in self._loop.state.open.values() if each.group_id == each.id]
        while self.step() != "complete":
            pass
        return [completion(state) for state in states]

    def warmup(self, selectors: Sequence[Selector] | None = None, max_tokens: int | None = None) -> None:
        """Compile ahead for `selectors` and for prompts of up to `max_tokens` in flight; by default, for everything."""
        processor = self._processor
        given = (
            BUILT_IN_SELECTORS.values()
            if selectors is None
            else errors.require_list("selectors", selectors, "selectors")
        )
        blending = [each for each in map(processor.selector, given) if not isinstance(each, FullPrefill)]
        tokens = (
            processor.limits.max_batched_tokens
            if max_tokens is None
            else errors.require_int("max_tokens", max_tokens, 1)
        )
        models = [processor, processor.unlearned()] if processor.adapters else [processor]
        probes = sorted({model.layers(each) for model in models for each in blending} - {()})
        digests, drifts = any(map(processor.ranks_tokens, blending)), any(map(processor.drifts, blending))
        learned = next(filter(None, map(processor.learned, blending)), None)
        with self._loop.using_the_backend():
            self._loop.backend.warmup(Warmup(tokens, bool(blending), probes, digests, drifts, learned))

    @property
    def now(self) -> float:
        """Seconds since the engine was made: the clock of arrivals and of the trace."""
        return self._loop.clock.now()

    @property
    def stats(self) -> Stats:
        loop = self._loop
        return stats(loop.state, loop.backend.counts + (loop.loader.tiers.counts if loop.loader else Counter()))

    @property
    def trace(self) -> Trace:
        """The last iterations, as many as the `trace` setting says."""
        return self._loop.trace

    def __repr__(self) -> str:
        return f"Engine({self._loop.backend})"

    @property
    def _folder(self) -> "Folder":
        if self._loop.loader is None or self._loop.loader.tiers.folder is None:
            raise JblendError("this engine has no store; make it with store=PATH")
        return self._loop.loader.tiers.folder

    def _finish(self, requests: list[Request], arrival: float) -> list[sequence.Sequence]:
        return unless_failed(self._loop.finish(requests, arrival))
