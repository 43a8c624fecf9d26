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

from jblend.backends.calls import ProbeRows
from jblend.backends.chunks import ChunkRunner, EncodedChunk, join_drift
from jblend.backends.jax_settings import default_numerics
from jblend.backends.outputs import list_output_rows, store_outputs
from jblend.backends.phases import PhaseTimer
from jblend.backends.runner import COPIED_AT_ONCE, Runner
from jblend.backends.steps import StepRunner
from jblend.errors import EngineDeadError, JblendError
from jblend.hooks import Encoder
from jblend.messages.plan import Build, Placement, Plan, PlanResult, Warmup, join_attention
from jblend.messages.request import Edit
from jblend.model.batch import Run
from jblend.text.prompt import TokenIds


class Download(NamedTuple):
    """Arrays that the device is still computing, and what puts them into the `PlanResult` once they are on the host."""

    arrays: Any
    add_to_result: Callable[[Any], None]


class DeviceBackend:
    """Turns each plan into calls on the device.

    `steps` launches prefill, decode and sampling, and `chunks` the work on documents. `runner` holds the model and
    the pool for both. JAX's calls are asynchronous, so to launch one is only to queue it.
    """

    def __init__(self, runner: Runner, preamble: TokenIds, instruction: TokenIds, cache_dtype: str | None) -> None:
        self.runner = runner
        self.chunks = ChunkRunner(runner, instruction, cache_dtype)
        self.steps = StepRunner(runner)
        self._preamble = preamble
        self._instruction = instruction
        self._timer_thread = ThreadPoolExecutor(1, "jblend-phases")

    def __str__(self) -> str:
        return str(self.runner)

    @property
    def counts(self) -> Counter[str]:
        return self.runner.executables.counts + self.runner.bucketing.counts

    def run(self, plan: Plan) -> PlanResult:
        """Launch all of the plan's calls, wait for the device once, and return what they gave."""
        result = PlanResult()
        timer = PhaseTimer(self.runner.executables, self._timer_thread)
        with default_numerics(), self._explaining_failures(timer, plan.placements):
            downloads = list(self._launch(plan, timer, result))
            last_call = self.runner.executables.latest  # so that this also waits for calls that return nothing
            _, on_host = jax.device_get((last_call, [download.arrays for download in downloads]))
            if self.chunks.cache_dtype:  # quantizing has ended by now, but nothing above would show that it failed
                jax.block_until_ready([kv.blocks for kv in result.built.values() if isinstance(kv, EncodedChunk)])
            result.seconds.update(timer.seconds())
        for download, arrays in zip(downloads, on_host, strict=True):
            download.add_to_result(arrays)
        return result

    def _launch(self, plan: Plan, timer: PhaseTimer, result: PlanResult) -> Iterator[Download]:
        """Launch the plan's phases in order, and yield what the host needs back from each."""
        if plan.copies:
            timer.begin("copy")
            for start in range(0, len(plan.copies), COPIED_AT_ONCE):
                self.runner.copy_pages(plan.copies[start : start + COPIED_AT_ONCE])

        digests = [build for build in plan.builds if build.is_digest]
        if digests:
            timer.begin("digest")
            for build in digests:
                yield Download(self.chunks.digest(build), partial(self._add_build, result, build))

        encodes = [build for build in plan.builds if not build.is_digest]
        if encodes:
            timer.begin("encode")
            for build in encodes:
                self._add_build(result, build, self.chunks.encode(build))  # it stays on the device

        if plan.placements:
            timer.begin("place")
            for _, placements in groupby(plan.placements, attrgetter("sequence_id")):
                self.chunks.place(list(placements))

        drifting = [placement for placement in plan.placements if len(placement.drift_positions)]
        if drifting:
            timer.begin("drift")
            for placement in drifting:
                yield Download(self.chunks.drift(placement), partial(_store_drift, result, placement))

        if plan.decodes.sequence_ids or plan.computes:
            timer.begin("step")
            rows = list_output_rows(plan.decodes, plan.computes)
            outputs = self.steps.launch(plan.decodes, plan.computes, rows)
            if outputs:
                yield Download(outputs, partial(store_outputs, result, rows, len(plan.decodes.sequence_ids)))

        if plan.probes:
            timer.begin("probe")
            for parts in self.runner.bucketing.share_probes(plan.probes):
                yield Download(self._launch_probes(parts), partial(_add_attention, result, parts))

    @default_numerics()
    def warmup(self, wanted: Warmup) -> None:
        """Compile every executable that `wanted` calls for, by running it once on padding alone."""
        runner = self.runner
        bucketing = runner.bucketing
        tokens = wanted.tokens
        calls = self.steps.warmup_calls(tokens, wanted.step_options)
        calls += [runner.bank.warmup, partial(runner.copy_pages, [])]
        if wanted.blends:
            for adapter, bucket in product(wanted.encoding_adapters, bucketing.encodes.up_to(tokens)):
                calls.append(partial(runner.encode, [], min_bucket=bucket, encoding_adapter=adapter))
            # The preamble is kept in the model's dtype, and no transform edits it.
            calls.append(partial(self._place_padding, None, ()))
            calls += [partial(self._place_padding, self.chunks.cache_dtype, edits) for edits in [(), *wanted.edits]]
        for encoder, preamble in wanted.encoders:
            chunk_buckets = sorted(bucketing.whole_chunks_up_to(tokens, len(preamble)))
            calls += [partial(self._encode_padding, encoder, preamble, bucket) for bucket in chunk_buckets]
        for (layers, takes_max), bucket in product(wanted.probes, bucketing.probes.up_to(tokens)):
            calls.append(partial(runner.probe, [], np.zeros((2, 0)), layers, takes_max=takes_max, min_bucket=bucket))
        if wanted.digests:
            buckets = bucketing.passes.up_to(tokens + len(self._instruction))
            calls += [partial(runner.digest, [], min_bucket=bucket) for bucket in buckets]
        if wanted.drifts:
            calls += [partial(runner.drift, [], min_bucket=bucket) for bucket in bucketing.passes.up_to(tokens)]

        timer = PhaseTimer(runner.executables, self._timer_thread)
        timer.begin("warm-up")
        with self._explaining_failures(timer):
            runner.executables.warm_up(calls)
            if wanted.blends:
                self.chunks.preamble_kv(self._preamble)
            jax.block_until_ready((runner.pool, runner.executables.latest))

    def _launch_probes(self, parts: list[ProbeRows]) -> jax.Array:
        runs = []
        for probe, rows in parts:
            positions = probe.positions[rows]
            runs.append(Run(probe.tokens[positions], positions, probe.pages, outputs=0))
        row_weights = np.concatenate([probe.weights[:, rows] for probe, rows in parts], 1)
        first = parts[0].probe  # the probes of one call are of one kind
        adapters = [probe.adapter for probe, _ in parts]
        return self.runner.probe(runs, row_weights, first.layers, first.head_weights, first.takes_max, adapters)

    def _add_build(self, result: PlanResult, build: Build, outputs: list[Any]) -> None:
        """Add the entry that a build's last call completes, or else the outputs that a later plan will bring back."""
        outputs = [*build.earlier_outputs, *outputs]
        if not build.is_last:
            result.unfinished_outputs.extend(outputs)
        elif build.is_digest:
            result.built[build.key] = self.chunks.rank_tokens(build.chunk, outputs)
        else:
            result.built[build.key] = self.chunks.join_encoded(build.chunk, outputs)

    def _place_padding(self, dtype: str | None, edits: tuple[Edit, ...]) -> None:
        blocks = self.runner.quantize(self.runner.encode([], min_bucket=1), tokens=1, dtype=dtype)
        self.runner.place(blocks, self.chunks.rows_of(()), np.zeros(0, np.int32), edits)

    def _encode_padding(self, encoder: Encoder, preamble: TokenIds, bucket: int) -> None:
        self.runner.encode_by_hook(encoder, (), self.chunks.preamble_kv(preamble), len(preamble), bucket)

    @contextmanager
    def _explaining_failures(self, timer: PhaseTimer, placements: Sequence[Placement] = ()) -> Iterator[None]:
        """Name the phase in a device's error. If it cost a buffer that the engine needs, raise `EngineDeadError`."""
        try:
            yield
        except Exception as error:
            self.runner.executables.latest = None
            reason = (str(error).splitlines() or [type(error).__name__])[0]
            cause = f"the device failed in the {timer.failed_phase()} phase: {reason}"
            if "RESOURCE_EXHAUSTED" in reason:
                cause += "; try fewer pages, a lower max_batched_tokens or a smaller dtype"
            chunks = [cast(EncodedChunk, placement.kv).blocks for placement in placements]
            if not _are_intact((self.runner.model, self.runner.pool, self.steps.sequences.device_tables, chunks)):
                raise EngineDeadError(f"{cause}, and a buffer was lost") from error
            if isinstance(error, jax.errors.JaxRuntimeError):
                raise JblendError(cause) from error
            raise


def _store_drift(result: PlanResult, placement: Placement, drift_by_call: list[np.ndarray]) -> None:
    result.drift.setdefault(placement.sequence_id, []).append(join_drift(placement, drift_by_call))


def _add_attention(result: PlanResult, parts: Sequence[ProbeRows], attention_by_run: np.ndarray) -> None:
    """Add one call's attention to its requests', since a long question spans several calls."""
    for (probe, _), attention in zip(parts, attention_by_run, strict=False):  # the rest is padding
        earlier = result.attention.get(probe.sequence_id, 0)
        result.attention[probe.sequence_id] = join_attention(earlier, attention, probe.takes_max)


def _are_intact(arrays: object) -> bool:
    """Return whether none of the arrays was donated, or came from a failed computation. Waiting shows both."""
    try:
        jax.block_until_ready(arrays)
    except RuntimeError:
        return False
    return True
