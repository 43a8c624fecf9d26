"""`Engine`: everything that a caller can ask of a loaded model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Never, overload

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.config.settings import Settings
from jblend.engine import documents as document_methods
from jblend.engine import request_checks
from jblend.engine.handle import Handle, raise_first_error
from jblend.engine.input_processor import InputProcessor
from jblend.engine.inspection import Inspection, Inspector
from jblend.engine.registry import DocumentRegistry
from jblend.engine.startup import EngineInfo, EngineParts, start
from jblend.errors import JblendError
from jblend.hooks import AnyMethod
from jblend.host.clock import Clock
from jblend.messages.completion import Completion
from jblend.messages.plan import Backend, Plan, PlanResult
from jblend.messages.request import Request, Sampling
from jblend.scheduler.loop import Loop
from jblend.scheduler.stats import Stats, stats
from jblend.scheduler.trace import Trace
from jblend.text.prompt import AnyPrompt, TokenPrompt

if TYPE_CHECKING:
    from jax.typing import DTypeLike

    from jblend.engine.indexing.indexer import Indexed
    from jblend.engine.indexing.sources import Paths
    from jblend.store.folder import Folder

NameOrPath = str | os.PathLike[str]
BatchAdapters = NameOrPath | Sequence[NameOrPath | None] | None
Logprobs = Float[np.ndarray, "ids vocabulary"]


class Engine:
    """A model with its paged KV pool, its chunk cache and a continuous-batching scheduler.

    Make one with `from_pretrained`, and use it from one thread.
    Every error that a caller can cause is a `JblendError`, and leaves the engine usable.

    Example:
        engine = Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        prompt = Prompt(documents=["The ferry leaves at noon."], question="When does the ferry leave?")
        print(engine.generate(prompt).text)
    """

    def __init__(self, parts: EngineParts) -> None:
        self.input_processor = parts.input_processor
        self._loop = parts.loop
        self._runner = parts.runner  # holds the model and the pool inside the back end; None if that is simulated
        self._weights_hash = parts.weights_hash
        corpus = parts.input_processor.corpus
        self._registry = DocumentRegistry(corpus) if corpus else None

    @classmethod
    def from_pretrained(
        cls,
        model: NameOrPath,
        *,
        revision: str | None = None,
        dtype: "DTypeLike | None" = None,
        weight_dtype: Literal["int8"] | None = None,
        attention: Literal["auto", "xla", "native", "triton", "mosaic"] = "auto",
        max_model_len: int | None = None,
        preamble: Literal["neutral", "none", "bos"] | Sequence[int] | None = None,
        profile: NameOrPath | None = None,
        encoding_adapter: bool = True,
        window: int | Sequence[int | None] | None = None,
        sinks: int | Sequence[int] | None = None,
        max_adapters: int = 0,
        max_adapter_rank: int = 16,
        tensor_parallel: int = 1,
        pages: int | None = None,
        page_size: int | None = None,
        max_sequences: int | None = None,
        max_batched_tokens: int | None = None,
        policy: Literal["decode_first", "mixed"] = "decode_first",
        prefix_cache: bool = True,
        trace: int = 0,
        chunk_cache_bytes: int | str | None = None,
        host_cache_bytes: int | str = 0,
        store: NameOrPath | None = None,
        store_bytes: int | str | None = None,
        store_dtype: Literal["float16", "bfloat16", "int8"] | None = None,
        store_deadline: float | None = None,
        detect_documents: bool = False,
        random_weights: bool = False,
        compilation_cache: bool = True,
        **misspelled: Never,
    ) -> "Engine":
        """Load a model, and allocate its KV pool.

        A setting that is None is chosen for the device; docs/api.md has those defaults.
        A size in bytes may also be a string, such as "20GB".

        Args:
            model: A name on the Hugging Face hub, or a folder.
            revision: The branch, tag or commit of a hub name. By default, the newest commit of main.
            dtype: float32, bfloat16 or float16.
            weight_dtype: "int8" quantizes the matrices as they load. Activations stay in `dtype`.
            attention: The attention kernels. "auto" takes the fastest that can run; a named one runs or raises.
            max_model_len: The most tokens of a prompt and its answer.
            preamble: The text that each document is encoded behind, by name or as token ids.
            profile: The file that `jblend calibrate` wrote, in place of the one that ships for the model.
            encoding_adapter: Encode documents with the profile's LoRA, or with the one that has filled the `store`.
            window: The sliding window, for all layers or for each, in place of the config's.
            sinks: How many first tokens a windowed layer always sees.
            max_adapters: How many LoRA adapters can be in one batch.
            max_adapter_rank: The highest rank of any of them.
            tensor_parallel: How many devices to split the model over.
            pages: The size of the KV pool.
            page_size: The tokens in a page.
            max_sequences: How many sequences run at once. Each sample or beam counts.
            max_batched_tokens: The token budget of one iteration. Longer prefills are chunked.
            policy: Whether decodes go first in an iteration, or all work goes in order of arrival.
            prefix_cache: Reuse the pages of prompts that start alike.
            trace: How many iterations `engine.trace` keeps.
            chunk_cache_bytes: Device memory for cached chunks.
            host_cache_bytes: Host memory for chunks that the device has dropped.
            store: A folder or an fsspec URL that keeps chunks between runs.
            store_bytes: The most that the store may hold.
            store_dtype: The type that cached KV is rounded to.
            store_deadline: Seconds to wait for a stored chunk before encoding it again.
            detect_documents: Find indexed text in plain prompts, and blend it. It needs a `store`.
            random_weights: Read only the config, which `model` may then name directly.
            compilation_cache: Keep compiled executables on disk.
            misspelled: Any other keyword is refused, with the nearest setting's name.
        """
        keywords = dict(locals())
        del keywords["cls"], keywords["model"], keywords["misspelled"]
        return cls.from_settings(model, Settings.parse(keywords | misspelled))

    @overload
    def generate(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        selector: AnyMethod | None = None,
        *,
        adapter: NameOrPath | None = None,
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Sequence[AnyPrompt],
        sampling: Sampling | None = None,
        selector: AnyMethod | None = None,
        *,
        adapter: BatchAdapters = None,
    ) -> list[Completion]: ...

    def generate(
        self, prompt: Any, sampling: Sampling | None = None, selector: AnyMethod | None = None, *, adapter: Any = None
    ) -> Any:
        """Answer a prompt, or a list of prompts as one batch. All are checked before any runs.

        Args:
            prompt: A prompt, or a list of them.
            sampling: How tokens are chosen. By default, greedily and up to 128 of them.
            selector: Which document tokens are recomputed. By default, `selectors.Calibrated(0.15)`.
                A `Method` adds an encoder or a transform, and one of those alone recomputes nothing.
            adapter: A LoRA adapter's folder, or its hub name with any "@REVISION".
                A list of prompts also takes a list, with one or None for each.

        Returns:
            A `Completion`, or a list of them in the prompts' order.
        """
        arrival = self.now
        requests = self._make_requests(
            prompt, adapter, lambda processor, _, one: processor.make_request(one, sampling, selector)
        )
        handles = self.run_requests(requests, arrival)
        raise_first_error(handles)
        completions = [handle.result() for handle in handles]
        return completions if _is_batch(prompt) else completions[0]

    def stream(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        selector: AnyMethod | None = None,
        *,
        adapter: NameOrPath | None = None,
    ) -> Iterator[str]:
        """Answer one prompt piece by piece. The arguments are those of `generate`.

        Returns:
            An iterator over the answer's text. Closing it cancels the request.
        """
        request = self.input_processor.with_adapter(adapter).make_request(prompt, sampling, selector)
        if request.sampling.beams == 1 and request.branches > 1:
            raise JblendError("a stream holds one answer; for several samples use generate or submit")
        return self._stream(request)  # a generator, so a bad request must be refused before it

    @overload
    def score(
        self,
        prompt: AnyPrompt,
        ids: Sequence[int],
        selector: AnyMethod | None = None,
        *,
        adapter: NameOrPath | None = None,
    ) -> Logprobs: ...

    @overload
    def score(
        self,
        prompt: Sequence[AnyPrompt],
        ids: Sequence[Sequence[int]],
        selector: AnyMethod | None = None,
        *,
        adapter: BatchAdapters = None,
    ) -> list[Logprobs]: ...

    def score(self, prompt: Any, ids: Any, selector: AnyMethod | None = None, *, adapter: Any = None) -> Any:
        """Compute the log-probabilities along a given continuation of a prompt, or of several as one batch.

        Args:
            prompt: A prompt, or a list of them.
            ids: The continuation's token ids. For a list of prompts, a list with a continuation for each.
            selector: As in `generate`.
            adapter: As in `generate`.

        Returns:
            An array [len(ids), vocabulary], whose row i is the distribution that `ids[i]` comes from.
            For a list of prompts, a list of them.
        """
        continuations: Sequence[Any] = [ids]
        if _is_batch(prompt):
            prompt = list(prompt)
            continuations = errors.require_list("ids", ids, "continuations, one for each prompt")
            if len(continuations) != len(prompt):
                raise JblendError(f"there are {len(prompt)} prompts and {len(continuations)} continuations")
        requests = self._make_requests(
            prompt, adapter, lambda processor, at, one: processor.scoring_request(one, continuations[at], selector)
        )

        # An empty continuation has no rows, so its prompt need not run.
        scores = [np.zeros((0, self.input_processor.config.vocabulary), np.float32) for _ in requests]
        to_run = [index for index, request in enumerate(requests) if request.continuations[0]]
        for index, handle in zip(to_run, self.run_requests([requests[index] for index in to_run]), strict=True):
            with errors.prefixed(f"prompt {index}") if len(requests) > 1 else nullcontext():
                raise_first_error([handle])
            scores[index] = handle.continuation_logprobs()[0]
        return scores if _is_batch(prompt) else scores[0]

    def inspect(
        self, prompt: AnyPrompt, selector: AnyMethod | None = None, *, adapter: NameOrPath | None = None
    ) -> Inspection:
        """Blend a prompt, and return its KV, its selection and the question's attention.

        The arguments are those of `generate`. The first call for each size compiles, even after `warmup`.

        Example:
            blended = engine.inspect(prompt)
            exact = engine.inspect(prompt, selectors.FullPrefill())
            error_by_token = abs(blended.kv.values - exact.kv.values).mean(axis=(0, 2, 3))
        """
        request = self.input_processor.with_adapter(adapter).make_request(prompt, Sampling(1), selector)
        with self.inspecting(request) as inspector:
            return inspector.inspection()

    def add_documents(
        self,
        documents: Sequence[str | Mapping[str, str] | Sequence[int]],
        selector: AnyMethod | None = None,
        *,
        cache_salt: str = "",
        adapter: NameOrPath | None = None,
    ) -> None:
        """Encode documents, or load them from the store, ahead of the prompts that will use them.

        Args:
            documents: Texts, `{"id": ...}` for indexed ones, or lists of token ids.
            selector: The one that those prompts will use. If it probes through digests, they are made too.
            cache_salt: That of those prompts.
            adapter: That of those prompts.
        """
        requests = self.input_processor.with_adapter(adapter).document_requests(documents, selector, cache_salt)
        document_methods.encode(self._loop, requests)

    def index(self, paths: "Paths", *, adapter: NameOrPath | None = None, **options: Any) -> "Indexed":
        """Split files into chunks, and encode those into the store. A second run does only what is left.

        Args:
            paths: A file or a folder, or a list of them.
            adapter: The LoRA adapter that prompts over these documents will use.
            options: `chunk_tokens`, `link_tokens`, `digests`, `shard`, `dry_run`, `text_column`, `id_column`,
                `encoding` and `cache_salt`. docs/indexing.md describes them.

        Returns:
            The counts of documents, chunks, tokens and bytes.
        """
        return document_methods.index(self._loop, self.input_processor.with_adapter(adapter), paths, options)

    def passages(self) -> Iterator[tuple[str, str]]:
        """Yield the id and the text of every indexed chunk, to build a retriever from.

        A document whose record is damaged is left out, with a warning.
        """
        return document_methods.passages(self._loop)

    def remove_documents(self, ids: Sequence[str]) -> None:
        """Delete the indexed documents of these ids, with their KV in the store, in host memory and on the device."""
        document_methods.remove(self._loop, self.input_processor, ids)

    def flush(self) -> None:
        """Wait until all that was encoded is in the store. Raises if a write has failed since the last call."""
        if self._loop.loader:
            self._loop.loader.tiers.flush()

    def tokenize(self, prompt: AnyPrompt) -> TokenPrompt:
        """Return the ids that the model will see: `prefix`, `chunks` and `question`, and all of them as `ids`."""
        return self.input_processor.tokenize(prompt)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, without control tokens."""
        return self.input_processor.detokenize(ids)

    def submit(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        selector: AnyMethod | None = None,
        *,
        arrival: float | None = None,
        adapter: NameOrPath | None = None,
    ) -> Handle:
        """Queue a request for `step` or `run` to work on. If it fails, it alone ends, with `finish_reason="error"`.

        Args:
            prompt: One prompt.
            sampling: As in `generate`.
            selector: As in `generate`.
            arrival: When it may start, on the clock of `now`. By default, at once.
            adapter: As in `generate`.

        Returns:
            A `Handle`, with the text so far and, in the end, the completion.
        """
        if arrival is not None and self.spans_hosts:
            raise JblendError("an engine over several hosts takes no arrival times, since their clocks differ")
        arrival = self.now if arrival is None else errors.require_finite("arrival", arrival)
        request = self.input_processor.with_adapter(adapter).make_request(prompt, sampling, selector)
        return self.submit_request(request, arrival)

    def cancel(self, handle: Handle) -> None:
        """End a submitted request now, and free its pages. One that has already ended stays as it is."""
        if not isinstance(handle, Handle):
            raise errors.invalid_value("the request to cancel", "what submit returned", handle)
        if not handle.finished and self._loop.state.open.get(handle.id) is not handle._sequence:
            raise JblendError("that request was submitted to another engine")
        self._loop.cancel([handle._sequence])

    def step(self) -> str:
        """Run one iteration of the scheduler, or wait for the next arrival.

        Returns:
            "progressed"; "stalled" if it computed nothing, and only preempted requests to make room;
            or "complete" if no request is left.
        """
        return self._loop.step()

    def run(self) -> list[Completion]:
        """Step until no request is left, and return the completions of those that were open, in order of submission."""
        handles = [Handle(sequence) for sequence in self._loop.state.open.values() if sequence.group_id == sequence.id]
        while self.step() != "complete":
            pass
        return [handle.result() for handle in handles]

    def warmup(self, selectors: Sequence[AnyMethod] | None = None, max_tokens: int | None = None) -> None:
        """Compile ahead, so that no request waits for the compiler.

        Args:
            selectors: Those that requests will use. By default, all built-in ones.
            max_tokens: The most prompt tokens that will be in flight at once. By default, any number.
        """
        self._loop.warmup(self.input_processor.warmup_for(selectors, max_tokens))

    @property
    def now(self) -> float:
        """Seconds since the engine was made. Arrivals and the trace go by this clock."""
        return self._loop.clock.now()

    @property
    def stats(self) -> Stats:
        """The counters since the engine was made, and the state of its queues, pool and caches."""
        counts = self._loop.backend.counts
        if self._loop.loader:
            counts = counts + self._loop.loader.tiers.counts
        return stats(self._loop.state, counts)

    @property
    def trace(self) -> Trace:
        """The last iterations, as many as the `trace` setting says."""
        return self._loop.trace

    def __repr__(self) -> str:
        return f"Engine({self._loop.backend})"

    # What follows, with `input_processor`, is for jblend's own server, sweeps, calibration, simulator and checks.
    # They make a `Request` with the input processor and hand it in here. It may change in any release.

    @classmethod
    def from_settings(
        cls,
        model: NameOrPath,
        settings: Settings,
        *,
        preambles: Sequence[str | Sequence[int] | None] = (),
        emulate_gpu: bool = False,
    ) -> "Engine":
        """Load a model with settings that are already checked.

        Args:
            model: As in `from_pretrained`.
            settings: Its keywords.
            preambles: These stand in for the settings' preamble. The first is the engine's own, and
                `input_processor.with_preamble` gives the others, which share the weights, the pool and the cache.
            emulate_gpu: Run on a CPU in a GPU's form, with interpreted kernels. That is slow, and is for checks.
        """
        from jblend.backends.jax_settings import default_numerics  # loads jax, which `import jblend` must not

        with default_numerics():
            return cls(start(model, settings, preambles, emulate_gpu))

    @classmethod
    def from_backend(cls, backend: Backend, input_processor: InputProcessor, clock: Clock, trace: int) -> "Engine":
        """Put the real scheduler over another back end, such as a simulated one. No token ends an answer early."""
        loop = Loop(input_processor.limits, backend, clock, input_processor.tokenizer, frozenset(), trace)
        return cls(EngineParts(input_processor, loop))

    @property
    def info(self) -> EngineInfo:
        """What the engine has loaded."""
        assert self._runner is not None, "a simulated engine loads nothing"
        return EngineInfo(self._runner.model, self._weights_hash, str(self._runner))

    @property
    def spans_hosts(self) -> bool:
        """Whether the model is split over several hosts, each of which must then be given the same requests."""
        return self._loop.spans_hosts

    @property
    def registry(self) -> DocumentRegistry:
        """Registers, lists and removes each salt's documents. Any thread may use it."""
        if self._registry is None:
            raise JblendError("this model has no tokenizer.json, so it can register no documents")
        return self._registry

    def forget_chunks(self, keys: Iterable[bytes]) -> None:
        """Drop the KV that `registry.remove` names from device and host memory, without waiting for the next poll."""
        document_methods.forget(self._loop, keys)

    def forget_all_chunks(self) -> None:
        """Empty the device's chunk cache, to free its memory."""
        self.forget_chunks(list(self._loop.state.cache.held()))

    def submit_request(self, request: Request, arrival: float) -> Handle:
        """Queue a request that the input processor has made."""
        sequence = self._loop.make_sequence(request, arrival)
        self._loop.submit(sequence)
        return Handle(sequence)

    def run_requests(self, requests: list[Request], arrival: float | None = None) -> list[Handle]:
        """Run requests as one batch, until each has ended or failed. If a step raises, all are cancelled."""
        sequences = self._loop.run_to_completion(requests, self.now if arrival is None else arrival)
        return [Handle(sequence) for sequence in sequences]

    @contextmanager
    def inspecting(self, request: Request) -> Iterator[Inspector]:
        """Run a request with one answer to its end, and hold its pages for reading until the block ends."""
        assert self._runner is not None, "a simulated engine has no KV"
        request = replace(request, inspected=True)
        request_checks.check_pages(request, self.input_processor.limits)  # it keeps what its windows have passed
        with self._loop.run_and_retain(request) as (sequence, pages):
            handle = Handle(sequence)
            raise_first_error([handle])
            yield Inspector(handle, pages, self._runner)

    @contextmanager
    def observing(self, observer: Callable[[Plan, PlanResult], None]) -> Iterator[None]:
        """Inside the block, call `observer` with each plan that the back end has run, and its result."""
        self._loop.observers.append(observer)
        try:
            yield
        finally:
            self._loop.observers.remove(observer)

    def requests_of_failed_step(self) -> set[int]:
        """After `step` has raised: return the ids of the requests that the device was working for, if any."""
        return {sequence.group_id for sequence in self._loop.attempted()}

    def _make_requests(
        self, prompt: Any, adapter: Any, make: Callable[[InputProcessor, int, Any], Request]
    ) -> list[Request]:
        """Call `make(processor, index, prompt)` for a prompt, or for each of a list, with its adapter's processor."""
        if not _is_batch(prompt):
            return [make(self.input_processor.with_adapter(adapter), 0, prompt)]
        prompts = list(prompt)
        adapters = adapter if isinstance(adapter, list | tuple) else [adapter] * len(prompts)
        if len(adapters) != len(prompts):
            raise JblendError(f"there are {len(prompts)} prompts and {len(adapters)} adapters")
        requests = []
        for index, name in enumerate(adapters):
            with errors.prefixed(f"prompt {index}"):
                requests.append(make(self.input_processor.with_adapter(name), index, prompts[index]))
        return requests

    def _stream(self, request: Request) -> Iterator[str]:
        with self._loop.submitted([request], self.now) as (sequence,):
            handle = Handle(sequence)
            sent = 0
            while True:
                piece = handle.text[sent:]
                if piece:
                    sent += len(piece)
                    yield piece
                elif handle.finished:
                    break
                else:
                    self.step()
        raise_first_error([handle])

    def _store_folder(self) -> "Folder":
        return document_methods.store_folder(self._loop)


def _is_batch(prompt: Any) -> bool:
    """Say whether this is a list of prompts. A string or a dict is one bad prompt, and is refused as that."""
    return isinstance(prompt, Iterable) and not isinstance(prompt, str | dict)
