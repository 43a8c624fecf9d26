"""Time the first token by phase, and decoding. Cases take turns, so that a drifting machine treats them alike."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import cycle, islice
from statistics import mean, median
from time import perf_counter
from typing import Any

import numpy as np
from rich.table import Table

from jblend import errors
from jblend.engine import Engine
from jblend.messages.completion import Completion
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import selector_by_name
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt

log = logging.getLogger(__name__)

FULL_PREFILL = "full prefill"  # the name of the case that others are compared with
PHASES = ("encode", "place", "drift", "prefill", "probe", "select", "recompute")
MAX_PROMPT_TOKENS = 2**20
# This makes a question longer. Words of the documents would draw the question's attention to where they stand.
QUESTION_FILLER = "Please read everything with care, keep your reply brief, and do not guess."

# Measurements by name. Most cases give seconds: `first_token`, its phases, and `decode` for one later token.
Timing = dict[str, float]
Case = Callable[[], Timing]  # each call does the work once, and measures it


@dataclass(frozen=True)
class Workload:
    """The shape of a prompt, and whether the sample text or random ids fill it.

    The words matter a little: the later the selected tokens stand, the more keys each attends to, and over random ids
    a model attends mostly to what is recent.
    """

    chunks: int = 10
    chunk_tokens: int = 200
    prefix_tokens: int = 20
    question_tokens: int = 28
    decode_tokens: int = 32
    random_ids: bool = False

    def __post_init__(self) -> None:
        for name in ("chunks", "chunk_tokens", "prefix_tokens", "question_tokens", "decode_tokens"):
            errors.require_int(name, getattr(self, name), 1)
        if self.prompt_tokens > MAX_PROMPT_TOKENS:
            raise errors.invalid_value("the prompt", "at most a million tokens", self.prompt_tokens)

    @property
    def prompt_tokens(self) -> int:
        return self.prefix_tokens + self.chunks * self.chunk_tokens + self.question_tokens

    def prompts(self, engine: Engine, same_chunks: bool = True) -> Iterator[TokenPrompt]:
        """Yield prompts without end. Each has the same chunks in a new order, or chunks that no earlier one had."""
        rng = np.random.default_rng(0)
        if self.random_ids:
            text = rng.integers(256, size=self.prompt_tokens + 1).tolist()
            filler = tuple(rng.integers(256, size=self.question_tokens).tolist())
            sources = [TokenPrompt((), (), ())]
        else:
            sources = [
                engine.tokenize(Prompt(system=sample.SYSTEM, documents=sample.documents(), question=question))
                for question in sample.QUESTIONS
            ]
            text = [id for chunk in sources[0].chunks for id in chunk]
            filler = engine.input_processor.tokenize_document(QUESTION_FILLER)
        padding = np.resize(filler[::-1], self.question_tokens)[::-1].tolist()
        # The source's prefix and question are cut to length, or filled up. The question keeps its end.
        for number, source in enumerate(cycle(sources), 1):
            chunks = np.resize(np.roll(text, 0 if same_chunks else number), (self.chunks, self.chunk_tokens))
            prefix = np.resize([*source.prefix, *text], self.prefix_tokens)
            question = [*padding, *source.question][-self.question_tokens :]
            yield Prompt.from_ids(prefix.tolist(), rng.permutation(chunks).tolist(), question)


def engine_cases(
    engine: Engine, workload: Workload, ratios: Sequence[float], cold: bool, other_selectors: Sequence[str] = ()
) -> dict[str, Case]:
    """Return cases for full prefill with decoding, and for the default selector's first token at each ratio.

    `other_selectors` are names, and run at the first ratio. `cold` adds a blend that must first encode its chunks.
    """

    def make_case(selector: Selector | None, cached: bool = True, decode_tokens: int = 0) -> Case:
        prompts = workload.prompts(engine, same_chunks=cached)

        def run() -> Timing:
            prompt = next(prompts)
            if cached:
                engine.add_documents(prompt.chunks, selector)
            started = perf_counter()
            completion = engine.generate(prompt, Sampling(1 + decode_tokens, ignore_eos=True), selector)
            seconds = perf_counter() - started
            if cached:
                _require_cached([completion])
            assert completion.ttft is not None
            assert not completion.usage.prefix_hit, "time an engine without a prefix cache"
            timing = completion.blend.times | {"first_token": completion.ttft}
            later_tokens = len(completion.token_ids) - 1
            if later_tokens:
                timing["decode"] = (seconds - completion.ttft) / later_tokens
            return timing

        return run

    cases = {FULL_PREFILL: make_case(FullPrefill(), decode_tokens=workload.decode_tokens)}
    for ratio in ratios:
        cases[f"ratio {ratio:g}"] = make_case(selector_by_name("default", ratio))
    for name in other_selectors:
        cases[f"{name} {ratios[0]:g}"] = make_case(selector_by_name(name, ratios[0]))
    if cold:
        cases["nothing cached"] = make_case(None, cached=False)
    return cases


def throughput_cases(engine: Engine, workload: Workload, requests: int) -> dict[str, Case]:
    """Return cases that answer `requests` prompts as one batch: by full prefill, and by blending cached chunks.

    A case gives the `rate` in requests a second, and the mean `prefix_hit` in tokens.
    """

    def make_case(selector: Selector) -> Case:
        prompts = workload.prompts(engine)
        sampling = Sampling(workload.decode_tokens, ignore_eos=True)
        engine.add_documents(next(prompts).chunks)

        def run() -> Timing:
            batch = list(islice(prompts, requests))
            started = perf_counter()
            completions = engine.generate(batch, sampling, selector)
            seconds = perf_counter() - started
            _require_cached(completions)
            prefix_hit = mean(completion.usage.prefix_hit for completion in completions)
            return {"rate": requests / seconds, "prefix_hit": prefix_hit}

        return run

    return {FULL_PREFILL: make_case(FullPrefill()), "blending": make_case(selector_by_name("default"))}


def transformers_case(model: Any, engine: Engine, workload: Workload, compiled: bool = False) -> Case:
    """Return a case for full prefill and greedy decoding by a transformers model. `engine` only tokenizes."""
    import torch

    prompts = workload.prompts(engine)
    keyword = cache_keyword(model)
    forward = torch.compile(model) if compiled else model

    def next_token(ids: Sequence[int], cache: object) -> tuple[int, object]:
        output = forward(torch.tensor([ids], device=model.device), logits_to_keep=1, **{keyword: cache})
        return int(output.logits[0, -1].argmax()), getattr(output, keyword)  # int() waits for the device

    @torch.inference_mode()
    def run() -> Timing:
        ids = next(prompts).ids
        started = perf_counter()
        token, cache = next_token(ids, None)
        prefilled = perf_counter()
        for _ in range(workload.decode_tokens):
            token, cache = next_token([token], cache)
        return {"first_token": prefilled - started, "decode": (perf_counter() - prefilled) / workload.decode_tokens}

    return run


def cache_keyword(model: Any) -> str:
    """Return the name under which a transformers model takes its cache, which depends on the version."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


def time_in_turns(cases: Mapping[str, Case], repeats: int) -> dict[str, Timing]:
    """Run every case once a round, and return its medians over `repeats` rounds. One more goes first, to warm up."""
    timings: dict[str, list[Timing]] = {name: [] for name in cases}
    for round_number in range(errors.require_int("repeats", repeats, 1) + 1):
        log.info(f"timing round {round_number} of {repeats}" if round_number else "warming up")
        for name, case in cases.items():
            timings[name].append(case())
    return {name: _medians(rounds[1:]) for name, rounds in timings.items()}


def phase_table(timings: Mapping[str, Timing]) -> Table:
    """Return a table with a column for each case: its phases in milliseconds, its speedup and its decoding rate."""
    columns = timings.values()
    table = Table("median, ms", box=None, pad_edge=False)
    for name in timings:
        table.add_column(name, justify="right")
    for phase in (*PHASES, "first_token"):
        cells = [f"{timing[phase] * 1e3:,.1f}" if phase in timing else "" for timing in columns]
        if any(cells):
            table.add_row(phase.replace("_", " "), *cells)
    baseline = timings[FULL_PREFILL]["first_token"]
    table.add_row("times sooner", *(f"{baseline / timing['first_token']:.2f}" for timing in columns))
    decode_rates = [f"{1 / timing['decode']:,.1f}" if "decode" in timing else "" for timing in columns]
    table.add_row("decode, tokens/s", *decode_rates)
    return table


def _require_cached(completions: Sequence[Completion]) -> None:
    if any(completion.usage.encoded for completion in completions):
        raise errors.JblendError("the chunks do not fit in the chunk cache, so they cannot be timed as cached")


def _medians(rounds: Sequence[Timing]) -> Timing:
    return {name: median(timing[name] for timing in rounds) for name in rounds[-1]}
