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
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import selector_by_name
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt

log = logging.getLogger(__name__)

FULL, COLD = "full prefill", "nothing cached"
PHASES = ("encode", "place", "drift", "prefill", "probe", "select", "recompute")
# Seconds: `first_token`, its phases, and for each later token `decode`.
Timing = dict[str, float]
Case = Callable[[], Timing]


@dataclass(frozen=True)
class Workload:
    """The shape of a prompt, and what fills it.

    The words matter a little: the later the selected tokens stand, the more keys each meets, and over random ids a
    model attends mostly to what is recent.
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
        if self.tokens > 2**20:
            raise errors.invalid_value("the prompt", "at most a million tokens", self.tokens)

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + self.chunks * self.chunk_tokens + self.question_tokens

    def prompts(self, engine: Engine, cached: bool = True) -> Iterator[TokenPrompt]:
        """Each has the same chunks in a new order, or chunks that no earlier one had."""
        random = np.random.default_rng(0)
        if self.random_ids:
            text = random.integers(256, size=self.tokens + 1).tolist()
            ends = [TokenPrompt((), (), tuple(random.integers(256, size=self.question_tokens).tolist()))]
        else:
            asking = (Prompt(system=sample.SYSTEM, documents=sample.documents(), question=q) for q in sample.QUESTIONS)
            ends = list(map(engine.tokenize, asking))
            text = [id for chunk in ends[0].chunks for id in chunk]
        for number, end in enumerate(cycle(ends), 1):
            chunks = np.resize(np.roll(text, 0 if cached else number), (self.chunks, self.chunk_tokens))
            prefix = np.resize([*end.prefix, *text], self.prefix_tokens)
            question = np.resize([*text, *end.question][::-1], self.question_tokens)[::-1]
            yield Prompt.from_ids(prefix.tolist(), random.permutation(chunks).tolist(), question.tolist())


def engine_cases(
    engine: Engine, workload: Workload, ratios: Sequence[float], cold: bool, beside: Sequence[str] = ()
) -> dict[str, Case]:
    """Full prefill and its decoding, the default selector at each ratio, and with `cold` a blend that must encode.

    The selectors named in `beside` run at the first ratio.
    """

    def case(selector: Selector | None, cached: bool = True, decodes: int = 0) -> Case:
        prompts = workload.prompts(engine, cached)

        def run() -> Timing:
            prompt = next(prompts)
            if cached:
                engine.add_documents(prompt.chunks, selector)
            started = perf_counter()
            done = engine.generate(prompt, Sampling(1 + decodes, ignore_eos=True), selector)
            seconds, later = perf_counter() - started, len(done.token_ids) - 1
            if cached and done.usage.encoded:
                raise errors.JblendError("the chunks do not fit in the chunk cache, so they cannot be timed as cached")
            assert done.ttft is not None and not done.usage.prefix_hit, "time an engine without a prefix cache"
            return (
                done.blend.times
                | {"first_token": done.ttft}
                | ({"decode": (seconds - done.ttft) / later} if later else {})
            )

        return run

    cases = {FULL: case(FullPrefill(), decodes=workload.decode_tokens)}
    cases |= {f"ratio {ratio:g}": case(selector_by_name("default", ratio)) for ratio in ratios}
    cases |= {f"{name} {ratios[0]:g}": case(selector_by_name(name, ratios[0])) for name in beside}
    return cases | ({COLD: case(None, cached=False)} if cold else {})


def throughput_cases(engine: Engine, workload: Workload, requests: int) -> dict[str, Case]:
    """So many requests at once, by full prefill and by the default selector over cached chunks.

    A case gives the `rate` in requests a second, and the mean `prefix_hit` in tokens.
    """

    def case(selector: Selector) -> Case:
        prompts, sampling = workload.prompts(engine), Sampling(workload.decode_tokens, ignore_eos=True)
        engine.add_documents(next(prompts).chunks)

        def run() -> Timing:
            batch, started = list(islice(prompts, requests)), perf_counter()
            hit = mean(each.usage.prefix_hit for each in engine.generate(batch, sampling, selector))
            return {"rate": requests / (perf_counter() - started), "prefix_hit": hit}

        return run

    return {FULL: case(FullPrefill()), "blending": case(selector_by_name("default"))}


def transformers_case(model: Any, engine: Engine, workload: Workload, compiled: bool = False) -> Case:
    """Full prefill and greedy decoding by a transformers model, with logits for the last row only."""
    import torch

    prompts, takes = workload.prompts(engine), signature(model.forward).parameters
    name = "cache" if "cache" in takes else "past_key_values"  # by its version
    call = torch.compile(model) if compiled else model

    def next_token(ids: Sequence[int], cache: object) -> tuple[int, object]:
        out = call(torch.tensor([ids], device=model.device), logits_to_keep=1, **{name: cache})
        return int(out.logits[0, -1].argmax()), getattr(out, name)  # int() waits for the device

    @torch.inference_mode()
    def run() -> Timing:
        ids, started = next(prompts).ids, perf_counter()
        token, cache = next_token(ids, None)
        first = perf_counter()
        for _ in range(workload.decode_tokens):
            token, cache = next_token([token], cache)
        return {"first_token": first - started, "decode": (perf_counter() - first) / workload.decode_tokens}

    return run


def alternate(cases: Mapping[str, Case], repeats: int) -> dict[str, Timing]:
    """Medians over `repeats` rounds, after one that warms up and is not counted."""
    rounds = []
    for number in range(errors.require_int("repeats", repeats, 1) + 1):
        log.info(f"timing round {number} of {repeats}" if number else "warming up")
        rounds.append({name: case() for name, case in cases.items()})
    return {name: {key: median(each[name][key] for each in rounds[1:]) for key in rounds[-1][name]} for name in cases}


def table(timings: Mapping[str, Timing]) -> Table:
    """A column a case, in milliseconds."""
    shown = Table("median, ms", box=None, pad_edge=False)
    for name in timings:
        shown.add_column(name, justify="right")
    for key in (*PHASES, "first_token"):
        if any(key in timing for timing in timings.values()):
            cells = (f"{timing[key] * 1e3:,.1f}" if key in timing else "" for timing in timings.values())
            shown.add_row(key.replace("_", " "), *cells)
    shown.add_row("times sooner", *(f"{timings[FULL]['first_token'] / t['first_token']:.2f}" for t in timings.values()))
    shown.add_row("decode, tokens/s", *(f"{1 / t['decode']:,.1f}" if "decode" in t else "" for t in timings.values()))
    return shown
