"""The JAX back end: carry out a plan on the device."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import cast

import jax
import numpy as np

from jblend.backends.chunks import Chunks, Encoded
from jblend.backends.runner import Runner
from jblend.errors import JblendError
from jblend.model.batch import Run
from jblend.plan import Compute, Plan, Probe, Result
from jblend.prompt import Ids


class DeviceBackend:
    def __init__(self, runner: Runner, preamble: Ids, instruction: Ids) -> None:
        self.runner, self._instruction = runner, instruction
        self._chunks = Chunks(runner, preamble, instruction)

    def run(self, plan: Plan) -> Result:
        result = Result()
        for build in plan.builds:
            with self._phase(result, "digest" if build.is_digest else "encode"):
                make = self._chunks.rank if build.is_digest else self._chunks.encode
                result.built[build.key] = make(build.chunk, build.pages)
        if plan.placements:
            with self._phase(result, "place"):
                for each in plan.placements:
                    self._chunks.place(each.chunk, cast(Encoded, each.kv), cast(np.ndarray, each.ranking), each.pages)
        if plan.computes:
            with self._phase(result, "step"):
                self._step(plan.computes, result)
        if plan.probes:
            with self._phase(result, "probe"):
                self._probe(plan.probes, result)
        return result

    def warmup(self, tokens: int, blends: bool, probes: Iterable[tuple[int, ...]], digests: bool) -> None:
        """Run each executable once on padding alone, for steps of up to `tokens` tokens."""
        runner = self.runner
        for size in runner.steps.up_to(tokens):
            outputs = runner.step([], [], size)
        for size in runner.outputs.up_to(tokens):
            runner.sample(outputs, size)
        if blends:
            for kv in self._chunks.preamble.pieces:
                runner.place([], kv, True)
            for size in runner.chunks.up_to(tokens):
                runner.place([], runner.encode([], size), True)
        for layers in probes:
            for size in runner.probes.up_to(tokens):
                runner.probe([], np.zeros(0), layers, size)
        for size in runner.probes.up_to(2 * tokens + len(self._instruction)) if digests else ():
            runner.digest([], size)
        runner.wait()

    def _step(self, computes: Sequence[Compute], result: Result) -> None:
        runs = [Run(each.ids, each.positions, each.pages, each.outputs) for each in computes]
        outputs = self.runner.step(runs, [each.sampling for each in computes])
        if not (count := sum(each.outputs for each in computes)):
            return
        tokens, logprobs, whole = self.runner.sample(outputs, count)
        scoring, row = any(each.scoring for each in computes), 0
        tokens, logprobs, whole = jax.device_get((tokens, logprobs, whole if scoring else None))
        for each in computes:
            if each.scoring:
                result.distributions[each.request] = np.array(whole[row : row + each.outputs])
            elif each.outputs:
                result.tokens[each.request] = int(tokens[row]), float(logprobs[row])
            row += each.outputs

    def _probe(self, probes: Sequence[Probe], result: Result) -> None:
        """Requests that want the same layers share calls; a long question spans several, whose results add up."""
        calls = []
        for layers in dict.fromkeys(probe.layers for probe in probes):
            for parts in self._in_calls([probe for probe in probes if probe.layers == layers]):
                runs = [Run(p.ids[rows], p.positions[rows], p.pages, outputs=0) for p, rows in parts]
                weights = np.concatenate([(rows >= len(p.ids) - p.counted) / p.counted for p, rows in parts])
                calls.append(([p.request for p, _ in parts], self.runner.probe(runs, weights, layers)))
        for (requests, _), attention in zip(calls, jax.device_get([call[1] for call in calls]), strict=True):
            for request, row in zip(requests, attention, strict=False):
                result.attention[request] = result.attention.get(request, 0) + row

    def _in_calls(self, probes: Sequence[Probe]) -> list[list[tuple[Probe, np.ndarray]]]:
        calls: list[list[tuple[Probe, np.ndarray]]] = []
        room = 0
        for probe in probes:
            rows = np.arange(len(probe.ids))
            while len(rows):
                if not room or len(calls[-1]) == self.runner.probes_at_once:
                    calls.append([])
                    room = self.runner.limits.max_batched_tokens
                calls[-1].append((probe, rows[:room]))
                rows, room = rows[room:], max(room - len(rows), 0)
        return calls

    @contextmanager
    def _phase(self, result: Result, name: str) -> Iterator[None]:
        started = perf_counter()
        try:
            yield
            self.runner.wait()
        except jax.errors.JaxRuntimeError as error:
            raise JblendError(f"the device failed in the {name} phase: {str(error).splitlines()[0]}") from error
        result.seconds[name] = result.seconds.get(name, 0) + perf_counter() - started
