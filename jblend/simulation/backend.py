"""The simulated back end: it checks a plan against a ledger, and advances a clock by what the plan would cost."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jblend.backends.calls import Bucketing
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.host.clock import SimulatedClock
from jblend.messages.completion import RowDetail
from jblend.messages.plan import Build, Compute, Decodes, Plan, PlanResult, Probe, Warmup
from jblend.simulation.cost_model import CostCounter, Machine
from jblend.simulation.ledger import Ledger, WrongRead
from jblend.text.grammar import allowed_tokens


@dataclass(frozen=True)
class SimulatedEntry:
    """Stands in for a chunk's KV, or for its ranking, in the chunk cache. It has a size and no contents."""

    key: bytes
    nbytes: int


class SimulatedBackend:
    """A back end with no model, which takes as long as `machine` would on a simulated clock.

    Its answers are hashes of what a request read, so a replay that differs in any way gives another answer.
    """

    def __init__(self, config: ModelConfig, limits: Limits, machine: Machine, clock: SimulatedClock) -> None:
        self._config = config
        self._limits = limits
        self._machine = machine
        self._clock = clock
        self._calls = Bucketing(limits)
        self._cost_counter = CostCounter(config, machine, self._calls)
        self.ledger = Ledger(limits)

    def __str__(self) -> str:
        return (
            f"{self._config.layers} layers in {self._machine.dtype} on a simulated {self._machine.name}, "
            f"{self._limits.pages:,} pages of {self._limits.page_size}"
        )

    @property
    def counts(self) -> Counter[str]:
        return self._calls.counts

    def run(self, plan: Plan) -> PlanResult:
        """Carry out the plan on the ledger, in a device's order. Raises `WrongRead` if it would read the wrong KV."""
        result = PlanResult()
        for admission in plan.admitted:
            if admission.has_blended_pages:
                self.ledger.share_rounds(admission.pages[: admission.num_matched])
        for source, target in plan.copies:
            self.ledger.copy(source, target)
        for build in plan.builds:
            self.ledger.build(build)
            if build.is_last:
                result.built[build.key] = self._entry(build)
            else:
                result.unfinished_outputs.extend([*build.earlier_outputs, *build.calls])
        for placement in plan.placements:
            if not isinstance(placement.kv, SimulatedEntry) or placement.kv.key != placement.chunk.key:
                raise WrongRead(f"request {placement.sequence_id} placed the KV of another chunk")
            self.ledger.place(placement)
            if len(placement.drift_positions):
                rng = np.random.default_rng(self.ledger.run_drift_pass(placement))
                result.drift.setdefault(placement.sequence_id, []).append(rng.random((2, len(placement.chunk.rows))))
        for compute in (*as_computes(plan.decodes), *plan.computes):
            self._compute(compute, result)
        # Decodes report in a list of their own.
        result.decoded.extend(map(result.tokens.pop, plan.decodes.sequence_ids))
        for probe in plan.probes:
            result.attention[probe.sequence_id] = self._attention(probe)

        for phase, costs in self._cost_counter.costs_by_phase(plan).items():
            result.seconds[phase] = sum(map(self._machine.seconds, costs))
        self._clock.wait_until(self._clock.now() + sum(result.seconds.values()))
        return result

    def warmup(self, wanted: Warmup) -> None:
        """Do nothing, since there is nothing to compile."""

    def _entry(self, build: Build) -> SimulatedEntry:
        """Return a cache entry of the real one's size."""
        tokens = len(build.chunk.ids)
        if build.is_digest:
            return SimulatedEntry(build.key, 4 * tokens * self._config.layers)  # four bytes for each token and layer
        padded_tokens = self._calls.blocks(tokens) * self._calls.block
        return SimulatedEntry(build.key, padded_tokens * self._config.kv_numbers * self._machine.itemsize)

    def _compute(self, compute: Compute, result: PlanResult) -> None:
        """Run one sequence's rows, and add to `result` outputs that are made up from the hashes of what they read."""
        metadata = compute.sampling_metadata
        sampling = metadata.sampling
        vocabulary = self._config.vocabulary
        first_output = len(compute.positions) - compute.outputs
        hashes = self.ledger.compute(compute)[first_output:]
        logprobs = -(hashes >> np.uint64(40)).astype(np.float32) / 2**24  # the top 24 bits, scaled to (-1, 0]

        # A row before the prompt's last gives the log-probability of the next prompt token, and samples nothing.
        prompt_rows = int(np.count_nonzero(compute.positions[first_output:] + 1 < metadata.prompt_length))
        if prompt_rows:
            result.prompt_logprobs[compute.sequence_id] = [
                (logprob, None) for logprob in logprobs[:prompt_rows].tolist()
            ]
        if compute.scoring:
            result.distributions[compute.sequence_id] = list(np.repeat(logprobs[:, None], vocabulary, 1))
        elif compute.outputs > prompt_rows:
            last_hash = int(hashes[-1])
            seed = (sampling.seed, metadata.branch) if sampling.temperature else 0
            allowed = range(vocabulary) if metadata.token_mask is None else allowed_tokens(metadata.token_mask)
            token = int(allowed[hash((last_hash, seed)) % len(allowed)])
            result.tokens[compute.sequence_id] = token, float(logprobs[-1])
            if sampling.beams > 1:
                scores = np.log(np.random.default_rng(last_hash).random(sampling.beams))
                best_first = sorted(scores.tolist(), reverse=True)
                candidates = [((last_hash + rank) % vocabulary, score, score) for rank, score in enumerate(best_first)]
                result.details[compute.sequence_id] = RowDetail(candidates=candidates)

    def _attention(self, probe: Probe) -> Float[np.ndarray, " context"]:
        """Return noise that leans to late positions, as a real question's attention does. They cost more to redo."""
        hashes = self.ledger.compute(probe)
        if not probe.is_last:  # so that how a question is split changes nothing
            return np.zeros(len(probe.tokens))
        length = int(probe.positions[-1]) + 1
        return np.random.default_rng(hashes[-1]).random(length) * np.linspace(1, 1.5, length)


def as_computes(decodes: Decodes) -> list[Compute]:
    """Return each decode as a `Compute` of one row."""
    return [
        Compute(request, tokens, np.array([position]), pages, outputs=1, sampling_metadata=metadata, scoring=False)
        for request, tokens, position, pages, metadata in zip(*decodes, strict=True)
    ]
