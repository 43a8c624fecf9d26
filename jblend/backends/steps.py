"""Launch a plan's step and its sampling. This runs for every token, so it works on whole columns where it can."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.outputs import Output, Sampled
from jblend.backends.runner import Runner
from jblend.backends.sequences import Sequences
from jblend.config.buckets import Buckets
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import Compute, Decodes
from jblend.model.batch import NO_ADAPTER, Batch, padded
from jblend.ops.sampling import Listed

# The `random` and `truncates` of `ops.sampling.sample`.
SAMPLERS = (False, False), (True, False), (True, True)


class Steps:
    """Nothing here waits for the device."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._calls, self._executables = runner, runner.calls, runner.executables
        model, slots = runner.model, runner.calls.decodes.sizes[-1]
        self.sequences = Sequences(slots, runner.width, model.config.vocabulary, model.parallel)
        self._head = replace(model, layers=())  # a call takes time for each array that it is given

    def launch(self, decodes: Decodes, computes: Sequence[Compute], outputs: Sequence[Output]) -> Sampled | None:
        """Compute the rows, and sample the `outputs` among them, if there are any."""
        sequences = self.sequences
        sequences.seat(
            (*decodes.requests, *(each.request for each in computes)),
            (*decodes.metadata, *(each.sampling_metadata for each in computes)),
            (*decodes.pages, *(each.pages for each in computes)),
        )
        slots = np.array([sequences.slots[each.request] for each in outputs], np.int32)
        wants = sequences.wants(slots)
        if wants.penalties:
            sequences.count_tokens(outputs, slots)
        while sequences.overflows:
            self._update()
        buckets = self._calls.steps if computes or wants.hidden_states else self._calls.decodes
        first, rest = self._calls.split_step(len(decodes.requests), computes)
        if first:
            self._step(buckets, Decodes(), first)
        hidden, states = self._step(buckets, decodes, rest)
        if not outputs:
            return None
        host = self._sampling_inputs(outputs, slots, len(decodes.requests))
        drawn, logits = self._sample(hidden, host, wants.random, wants.truncates)
        return Sampled(
            drawn,
            self._list_best(logits, host, False) if wants.top_logprobs else None,
            self._list_best(logits, host, True) if wants.offers else None,
            logits if wants.logits or any(each.scoring for each in computes) else None,
            states if wants.hidden_states else None,
        )

    def warmups(self, tokens: int) -> list[Callable[[], object]]:
        """A call on padding alone for each executable that steps of up to `tokens` tokens can need."""
        calls, config = self._calls, self._head.config
        zeros = lambda *shape, dtype: self._head.parallel.put(np.zeros(shape, dtype), jax.P())
        hidden = zeros(self._runner.limits.max_outputs, config.hidden, dtype=self._head.norm.dtype)
        found: list[Callable[[], object]] = [self._update]
        for buckets in (calls.steps, calls.decodes):
            found += [partial(self._step, buckets, Decodes(), [], size) for size in buckets.up_to(tokens)]
        for size in calls.outputs.up_to(tokens):
            host = self._sampling_inputs([], np.zeros(0, np.int32), 0, size)
            found += [partial(self._sample, hidden, host, *sampler) for sampler in SAMPLERS]
            found.append(partial(self._list_best, zeros(size, config.vocabulary, dtype=np.float32), host, False))
        return found

    def _update(self) -> None:
        """Upload changes to the tables ahead of a step, which has room for only so many."""
        sequences = self.sequences
        call = self._executables.get(programs.update, len(sequences), (sequences.on_device,), sequences.changes())
        with uninterrupted():  # the call consumes the old tables
            sequences.sent(call())

    def _step(
        self, buckets: Buckets, decodes: Decodes, computes: Sequence[Compute], least: int = 0
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the output rows; and unless `buckets` is that of decodes alone, those rows after each layer."""
        runner, sequences, max_outputs = self._runner, self.sequences, self._runner.limits.max_outputs
        size = self._calls.pad(buckets, len(decodes.requests) + sum(len(each.positions) for each in computes), least)
        alone = buckets is self._calls.decodes
        if alone:
            batch = self._batch(decodes, computes, size, sequences=size, outputs=size)
        else:
            batch = self._batch(decodes, computes, size, sequences=len(sequences), outputs=max_outputs)
        slots = [sequences.slots[each] for each in (*decodes.requests, *(each.request for each in computes))]
        host = batch, padded(slots, len(batch.tables), 0), sequences.changes()
        resident = runner.model, runner.pool, sequences.on_device
        if alone:
            call = self._executables.get(programs.decode, size, resident, host, outputs=max_outputs)
        else:
            call = self._executables.get(programs.step, size, resident, host)
        with uninterrupted():  # the call consumes the old pool and tables
            result, runner.pool, tables = call()
            sequences.sent(tables)
        return result

    def _batch(self, decodes: Decodes, computes: Sequence[Compute], size: int, sequences: int, outputs: int) -> Batch:
        """The rows, padded to these sizes. Their page tables are on the device."""
        count = len(decodes.requests)
        ids = padded(list(map(np.ndarray.item, decodes.tokens, decodes.positions)), size, 0)
        positions = padded(decodes.positions, size, 0)
        owners = padded(np.arange(count), size, sequences)
        wanted = list(range(count))
        stop = count
        for index, each in enumerate(computes, count):
            start, stop = stop, stop + len(each.positions)
            ids[start:stop] = each.tokens[each.positions]
            positions[start:stop] = each.positions
            owners[start:stop] = index
            wanted += range(stop - each.outputs, stop)
        metadata = *decodes.metadata, *(each.sampling_metadata for each in computes)
        adapters = padded(self._runner.bank.slots([each.adapter for each in metadata]), sequences, NO_ADAPTER)
        return Batch(
            ids, positions, owners, np.zeros((sequences, 0), np.int32), padded(wanted, outputs, size), adapters
        )

    def _sampling_inputs(
        self, outputs: Sequence[Output], slots: np.ndarray, decodes: int, least: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's settings, as words, and its slot. The first rows are the `decodes`."""
        slots = padded(slots, self._calls.outputs.fit(max(len(outputs), least)), 0)
        settings = self.sequences.settings.take(slots)
        settings["position"][: len(outputs)] = [each.position for each in outputs]
        for row, each in enumerate(outputs[decodes:], decodes):
            if each.in_prompt:
                settings["given"][row] = each.tokens[each.position + 1]
        return settings.view(np.int32).reshape(len(slots), -1), slots

    def _sample(self, hidden: jax.Array, host: Any, random: bool, truncates: bool) -> tuple[jax.Array, jax.Array]:
        resident = self._head, hidden, self.sequences.on_device.token_counts
        return self._executables.get(
            programs.sample, len(host[1]), resident, host, random=random, truncates=truncates
        )()

    def _list_best(self, logits: jax.Array, host: Any, penalize: bool) -> Listed:
        resident = logits, self.sequences.on_device.token_counts
        return self._executables.get(programs.list_best, len(logits), resident, (*host, np.array(penalize)))()
