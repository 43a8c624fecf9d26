"""The JAX back end: carry out a plan on the device."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby, product
from operator import attrgetter
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jblend.backends.chunks import Chunks, Encoded, joined_drift
from jblend.backends.outputs import collect, output_rows
from jblend.backends.phases import Phases
from jblend.backends.runner import COPIED_AT_ONCE, Runner
from jblend.backends.steps import Steps
from jblend.errors import EngineDeadError, JblendError
from jblend.messages.plan import Build, Placement, Plan, PlanResult, Probe, Warmup
from jblend.model.batch import Run
from jblend.profiles import Learned
from jblend.text.prompt import TokenIds


class Download(NamedTuple):
    """Arrays that the device is still computing, and what puts them into the result once they are on the host."""

    arrays: Any
    finish: Callable[[Any], None]


class DeviceBackend:
    def __init__(self, runner: Runner, preamble: TokenIds, instruction: TokenIds, kept: str | None) -> None:
        self.runner, self._preamble, self._instruction = runner, preamble, instruction
        self.chunks = Chunks(runner, instruction, kept)
        self.steps = Steps(runner)
        self._watcher = ThreadPoolExecutor(1, "jblend-phases")

    def __str__(self) -> str:
        return str(self.runner)

    @property
    def counts(self) -> Counter[str]:
        return self.runner.executables.counts + self.runner.calls.counts

    def run(self, plan: Plan) -> PlanResult:
        """Launch all of the plan's calls, and then wait for the device once."""
        result, phases = PlanResult(), Phases(self.runner.executables, self._watcher)
        with self._naming_failures(phases, plan.placements):
            downloads = list(self._launch(plan, phases, result))
            _, arrays = jax.device_get((self.runner.executables.latest, [each.arrays for each in downloads]))
            if self.chunks.dtype:  # packing has ended by now, but nothing above would show that it failed
                jax.block_until_ready([each.blocks for each in result.built.values() if isinstance(each, Encoded)])
            result.seconds.update(phases.seconds())
        for download, downloaded in zip(downloads, arrays, strict=True):
            download.finish(downloaded)
        return result

    def warmup(self, wanted: Warmup) -> None:
        """Run each executable once on padding alone."""
        runner, calls, tokens = self.runner, self.runner.calls, wanted.tokens
        warmups = self.steps.warmups(tokens)
        warmups += [runner.bank.warmup, partial(runner.copy, [])]
        if wanted.blends:
            warmups += [partial(runner.encode, [], size=size) for size in calls.encodes.up_to(tokens)]
            # The preamble is kept in the model's dtype; chunks are placed with their correction, or without.
            for dtype, learned in ((None, None), (self.chunks.dtype, None), (self.chunks.dtype, wanted.learned)):
                warmups.append(partial(self._place_padding, dtype, learned))
        for layers, size in product(wanted.probes, calls.probes.up_to(tokens)):
            warmups.append(partial(runner.probe, [], np.zeros((2, 0)), layers, size=size))
        if wanted.digests:
            sizes = calls.passes.up_to(2 * tokens + len(self._instruction))
            warmups += [partial(runner.digest, [], size=size) for size in sizes]
        if wanted.drifts:
            warmups += [partial(runner.drift, [], size=size) for size in calls.passes.up_to(tokens)]
        phases = Phases(runner.executables, self._watcher)
        phases.begin("warm-up")
        with self._naming_failures(phases):
            runner.executables.warm_up(warmups)
            if wanted.blends:
                self.chunks.preamble(self._preamble)
            jax.block_until_ready((runner.pool, runner.executables.latest))

    def _launch(self, plan: Plan, phases: Phases, result: PlanResult) -> Iterator[Download]:
        if plan.copies:
            phases.begin("copy")
            for start in range(0, len(plan.copies), COPIED_AT_ONCE):
                self.runner.copy(plan.copies[start : start + COPIED_AT_ONCE])
        if digests := [each for each in plan.builds if each.is_digest]:
            phases.begin("digest")
            for build in digests:
                yield Download(self.chunks.digest(build.chunk, build.pages), partial(self._keep_ranks, result, build))
        if encodes := [each for each in plan.builds if not each.is_digest]:
            phases.begin("encode")
            result.built.update({each.key: self.chunks.encode(each.chunk, each.pages) for each in encodes})
        if plan.placements:
            phases.begin("place")
            for _, placements in groupby(plan.placements, attrgetter("request")):
                self.chunks.place(list(placements))
        if drifting := [each for each in plan.placements if len(each.drift_positions)]:
            phases.begin("drift")
            for placement in drifting:
                yield Download(self.chunks.drift(placement), partial(_keep_drift, result, placement))
        if plan.decodes.requests or plan.computes:
            phases.begin("step")
            outputs = output_rows(plan.decodes, plan.computes)
            if sampled := self.steps.launch(plan.decodes, plan.computes, outputs):
                yield Download(sampled, partial(collect, outputs, len(plan.decodes.requests), result=result))
        if plan.probes:
            phases.begin("probe")
            for parts in self.runner.calls.share_probes(plan.probes):
                yield Download(self._probe(parts), partial(_add_attention, result, [probe for probe, _ in parts]))

    def _probe(self, parts: list[tuple[Probe, np.ndarray]]) -> jax.Array:
        runs = [Run(p.tokens[p.positions[rows]], p.positions[rows], p.pages, outputs=0) for p, rows in parts]
        weights, first = np.concatenate([p.weights[:, rows] for p, rows in parts], 1), parts[0][0]
        return self.runner.probe(runs, weights, first.layers, first.learned, [p.adapter for p, _ in parts])

    def _keep_ranks(self, result: PlanResult, build: Build, peaks: list[list[np.ndarray]]) -> None:
        result.built[build.key] = self.chunks.rank(build.chunk, peaks)

    def _place_padding(self, dtype: str | None, learned: Learned | None) -> None:
        runner, nothing = self.runner, np.zeros(0, np.int32)
        blocks = runner.quantize(runner.encode([], size=1), 1, dtype)
        runner.place(blocks, nothing, nothing, learned=learned)

    @contextmanager
    def _naming_failures(self, phases: Phases, placements: Sequence[Placement] = ()) -> Iterator[None]:
        """After an error, find out whether the weights, the pool, the tables and the placed chunks survived."""
        try:
            yield
        except Exception as error:
            self.runner.executables.latest = None
            reason = (str(error).splitlines() or [type(error).__name__])[0]
            cause = f"the device failed in the {phases.failed()} phase: {reason}"
            chunks = [cast(Encoded, each.kv).blocks for each in placements]
            if not _intact((self.runner.model, self.runner.pool, self.steps.sequences.on_device, chunks)):
                raise EngineDeadError(f"{cause}, and a buffer was lost") from error
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise JblendError(cause) from error
            raise


def _keep_drift(result: PlanResult, placement: Placement, calls: list[np.ndarray]) -> None:
    result.drift.setdefault(placement.request, []).append(joined_drift(placement, calls))


def _add_attention(result: PlanResult, probes: Sequence[Probe], attention: np.ndarray) -> None:
    """A long question spans several calls, whose results add up."""
    for probe, row in zip(probes, attention, strict=False):
        result.attention[probe.request] = result.attention.get(probe.request, 0) + row


def _intact(arrays: object) -> bool:
    """Waiting fails for an array that was consumed, and for one whose computation failed."""
    try:
        jax.block_until_ready(arrays)
    except RuntimeError:
        return False
    return True
