"""The simulated back end: it checks a plan against a ledger, and moves a clock by what the plan would cost."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from jblend.backends.calls import Calls
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.host.clock import SimulatedClock
from jblend.messages.completion import RowDetail
from jblend.messages.plan import Build, Compute, Decodes, Plan, PlanResult, Probe, Warmup
from jblend.simulation.cost_model import Loads, Machine
from jblend.simulation.ledger import Ledger, WrongRead


@dataclass(frozen=True)
class Built:
    key: bytes
    nbytes: int


class SimulatedBackend:
    """Its answers are hashes of what a request read, so a replay that differs in any way gives another answer."""

    def __init__(
        self, config: ModelConfig, limits: Limits, machine: Machine, clock: SimulatedClock, instruction: int
    ) -> None:
        self._config, self._limits, self._machine, self._clock = config, limits, machine, clock
        self._loads = Loads(config, machine.itemsize, machine.memory is None, Calls(limits), instruction)
        self.ledger = Ledger(limits)

    def __str__(self) -> str:
        return (
            f"{self._config.layers} layers in {self._machine.dtype} on a simulated {self._machine.name}, "
            f"{self._limits.pages:,} pages of {self._limits.page_size}"
        )

    @property
    def counts(self) -> Counter[str]:
        return self._loads.calls.counts

    def run(self, plan: Plan) -> PlanResult:
        result = PlanResult()
        for source, target in plan.copies:
            self.ledger.copy(source, target)
        for build in plan.builds:
            result.built[build.key] = self._build(build)
        for placement in plan.placements:
            if not isinstance(placement.kv, Built) or placement.kv.key != placement.chunk.key:
                raise WrongRead(f"request {placement.request} placed the KV of another chunk")
            self.ledger.place(placement)
            if len(placement.drift_positions):
                drift = np.random.default_rng(self.ledger.renew(placement)).random((2, len(placement.chunk.ids)))
                result.drift.setdefault(placement.request, []).append(drift)
        for compute in (*as_computes(plan.decodes), *plan.computes):
            self._compute(compute, result)
        result.decoded.extend(map(result.tokens.pop, plan.decodes.requests))
        for probe in plan.probes:
            result.attention[probe.request] = self._attention(probe)
        for phase, loads in self._loads.of(plan).items():
            result.seconds[phase] = sum(map(self._machine.seconds, loads))
        self._clock.wait_until(self._clock.now() + sum(result.seconds.values()))
        return result

    def warmup(self, wanted: Warmup) -> None:
        """There is nothing to compile."""

    def _build(self, build: Build) -> Built:
        self.ledger.erase(build.pages)
        tokens, config = len(build.chunk.ids), self._config
        if build.is_digest:
            return Built(build.key, 4 * tokens * config.layers)
        calls = self._loads.calls
        padded = calls.blocks(tokens) * calls.block
        return Built(build.key, padded * config.kv_numbers * self._machine.itemsize)

    def _compute(self, compute: Compute, result: PlanResult) -> None:
        seen = self.ledger.compute(compute)[len(compute.positions) - compute.outputs :]
        logprobs = -(seen >> np.uint64(40)).astype(np.float32) / 2**24
        request, sampling_metadata, vocabulary = compute.request, compute.sampling_metadata, self._config.vocabulary
        given = int(
            (compute.positions[len(compute.positions) - compute.outputs :] + 1 < sampling_metadata.prompt_length).sum()
        )
        if given:
            result.given[request] = [(each, None) for each in logprobs[:given].tolist()]
        if compute.scoring:
            result.distributions[request] = list(np.repeat(logprobs[:, None], vocabulary, 1))
        elif compute.outputs > given:
            seed = (
                (sampling_metadata.sampling.seed, sampling_metadata.branch)
                if sampling_metadata.sampling.temperature
                else 0
            )
            result.tokens[request] = hash((int(seen[-1]), seed)) % vocabulary, float(logprobs[-1])
            if sampling_metadata.sampling.beams > 1:
                scores = np.sort(np.log(np.random.default_rng(seen[-1]).random(sampling_metadata.sampling.beams)))[
                    ::-1
                ].tolist()
                offers = [((int(seen[-1]) + at) % vocabulary, each, each) for at, each in enumerate(scores)]
                result.details[request] = RowDetail(offers=offers)

    def _attention(self, probe: Probe) -> np.ndarray:
        """Noise that leans to late positions, as a real question's attention does; they cost more to recompute."""
        seen, count = self.ledger.compute(probe), int(probe.positions[-1]) + 1
        return np.random.default_rng(seen[-1]).random(count) * np.linspace(1, 1.5, count)


def as_computes(decodes: Decodes) -> list[Compute]:
    rows = zip(*decodes, strict=True)
    return [
        Compute(id, tokens, np.array([at]), pages, 1, sampling_metadata, False)
        for id, tokens, at, pages, sampling_metadata in rows
    ]
