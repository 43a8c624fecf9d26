"""Launch a plan's step and its sampling. This runs for every token, so it works on whole columns where it can."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.outputs import Output, Sampled, draws
from jblend.backends.runner import Runner
from jblend.backends.sequences import SequenceTables
from jblend.buckets import Ladder
from jblend.model.batch import NO_ADAPTER, Batch, padded
from jblend.ops.sampling import Drawn, Draws, Listed
from jblend.plan import Compute, Decodes

# The `random` and `truncates` of `ops.sampling.sample`.
SAMPLERS = (False, False), (True, False), (True, True)


class Steps:
    """Nothing here waits for the device."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._calls, limits, model = runner, runner.calls, runner.limits, runner.model
        slots = min(limits.max_sequences, limits.max_batched_tokens)
        self.tables = SequenceTables(slots, runner.width, model.config.vocabulary, model.split, runner.executables)
        self._head = replace(model, layers=())  # a call takes time for each array that it is given

    def launch(self, decodes: Decodes, computes: Sequence[Compute], outputs: Sequence[Output]) -> Sampled | None:
        """Compute the rows, and sample the `outputs` among them, if there are any."""
        requests = (*decodes.requests, *(each.request for each in computes))
        slots = self.tables.update(requests, (*decodes.pages, *(each.pages for each in computes)), outputs)
        ladder = self._calls.step_ladder(decodes, computes)
        first, rest = self._calls.split_step(len(decodes.requests), computes)
        if first:
            self._step(ladder, Decodes(), first, slots)
        hidden, states = self._step(ladder, decodes, rest, slots)
        if not outputs:
            return None
        samplings = [each.asker.sampling for each in outputs]
        host = self._sampling_inputs(outputs, slots)
        warm = [each for each in samplings if each.temperature]
        drawn, logits = self._sample(hidden, host, bool(warm), any(each.top_k or each.top_p < 1 for each in warm))
        return Sampled(
            drawn,
            self._list_best(logits, host, False) if any(each.top_logprobs for each in samplings) else None,
            self._list_best(logits, host, True) if host[0].searches.any() else None,
            logits if any(each.scoring or each.asker.sampling.logits for each in outputs) else None,
            states if any(each.hidden_layers for each in samplings) else None,
        )

    def warmups(self, tokens: int) -> list[Callable[[], object]]:
        """A call on padding alone for each executable that steps of up to `tokens` tokens can need."""
        calls, config = self._calls, self._head.config
        zeros = lambda *shape, dtype: self._head.split.put(np.zeros(shape, dtype), jax.P())
        hidden = zeros(self._runner.limits.max_outputs, config.hidden, dtype=self._head.norm.dtype)
        found: list[Callable[[], object]] = [self.tables.send]
        for ladder in (calls.steps, calls.decodes):
            found += [partial(self._step, ladder, Decodes(), [], {}, size) for size in ladder.up_to(tokens)]
        for size in calls.outputs.up_to(tokens):
            host = self._sampling_inputs([], {}, size)
            found += [partial(self._sample, hidden, host, *sampler) for sampler in SAMPLERS]
            found.append(partial(self._list_best, zeros(size, config.vocabulary, dtype=np.float32), host, False))
        return found

    def _step(
        self, ladder: Ladder, decodes: Decodes, computes: Sequence[Compute], slots: dict[int, int], least: int = 0
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the output rows; and unless `ladder` is that of decodes alone, those rows after each layer."""
        runner, count = self._runner, len(decodes.requests)
        lengths = [1] * count + [len(each.positions) for each in computes]
        size = self._calls.pad(ladder, sum(lengths), least)
        alone = ladder is self._calls.decodes
        sequences, outputs = (size, size) if alone else (len(self.tables), runner.limits.max_outputs)
        ids = padded([tokens[at] for tokens, at in zip(decodes.tokens, decodes.positions, strict=True)], size, 0)
        positions = padded(decodes.positions, size, 0)
        wanted, stop = list(range(count)), count
        for each in computes:
            start, stop = stop, stop + len(each.positions)
            ids[start:stop] = each.tokens[each.positions]
            positions[start:stop] = each.positions
            wanted += range(stop - each.outputs, stop)
        adapters = runner.bank.slots([each.adapter for each in (*decodes.askers, *(each.asker for each in computes))])
        batch = Batch(
            ids,
            positions,
            sequences=padded(np.arange(len(lengths)).repeat(lengths), size, sequences),
            tables=np.zeros((sequences, 0), np.int32),  # they are on the device
            outputs=padded(wanted, outputs, size),
            adapters=padded(adapters, sequences, NO_ADAPTER),
        )
        requests = (*decodes.requests, *(each.request for each in computes))
        host = batch, padded([slots[request] for request in requests], sequences, 0)
        if alone:
            return runner.run(programs.decode, size, host, self.tables.page_tables, outputs=runner.limits.max_outputs)
        return runner.run(programs.step, size, host, self.tables.page_tables)

    def _sampling_inputs(
        self, outputs: Sequence[Output], slots: dict[int, int], least: int = 0
    ) -> tuple[Draws, np.ndarray]:
        size = self._calls.outputs.fit(max(len(outputs), least))
        rows = padded([slots[each.request] for each in outputs], size, 0)
        return draws(outputs, size, self._head.config.vocabulary), rows

    def _sample(self, hidden: jax.Array, host: Any, random: bool, truncates: bool) -> tuple[Drawn, jax.Array]:
        resident, get = (self._head, hidden, self.tables.token_counts), self._runner.executables.get
        return get(programs.sample, len(host[1]), resident, host, random=random, truncates=truncates)()

    def _list_best(self, logits: jax.Array, host: Any, penalize: bool) -> Listed:
        resident = logits, self.tables.token_counts
        return self._runner.executables.get(programs.list_best, len(logits), resident, (*host, np.array(penalize)))()
