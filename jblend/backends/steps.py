"""Launch a plan's step and its sampling. This runs for every token, so it works on whole columns where it can."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from operator import attrgetter

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.outputs import OutputRow, StepOutputs, stack_token_masks
from jblend.backends.runner import Runner, pad_rows
from jblend.backends.sequences import SequenceSlots
from jblend.host.interrupts import uninterrupted
from jblend.messages.plan import Compute, Decodes, StepOptions
from jblend.model.batch import NO_ADAPTER, Batch, padded
from jblend.ops.sampling import TopTokens

# The `random` and `truncates` of `ops.sampling.sample`: greedy, random, and random with top-k or top-p.
SAMPLERS = ((False, False), (True, False), (True, True))
# For each output row, padded to a bucket: its record of `SAMPLING_RECORD` viewed as int32, and its sequence slot.
SamplingInputs = tuple[np.ndarray, np.ndarray]


class StepRunner:
    """Launches steps, and never waits for the device.

    A step is one flat batch: a row for each decode, then the rows of each `Compute` (chunked prefill or recompute).
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._bucketing = runner.bucketing
        self._executables = runner.executables
        model = runner.model
        max_running = runner.bucketing.decodes.sizes[-1]
        self.sequences = SequenceSlots(max_running, runner.table_width, model.config.vocabulary, model.parallel)
        # A step with no grammar uploads no masks. It passes these, which allow all, to the same executables.
        self._open_masks = {bucket: self._upload_masks([], bucket) for bucket in self._bucketing.outputs.sizes}

    def launch(self, decodes: Decodes, computes: Sequence[Compute], rows: Sequence[OutputRow]) -> StepOutputs | None:
        """Run the model on the step's tokens, and sample its output `rows`. Return None if there are no such rows."""
        # Bring the page tables and the token counts up to date.
        sequences = self.sequences
        sequences.assign(
            (*decodes.sequence_ids, *(compute.sequence_id for compute in computes)),
            (*decodes.metadata, *(compute.sampling_metadata for compute in computes)),
            (*decodes.pages, *(compute.pages for compute in computes)),
        )
        slot_of_row = np.array([sequences.slot_by_sequence[row.sequence_id] for row in rows], np.int32)
        needs = sequences.sampling_needs(slot_of_row)
        if needs.penalties:
            sequences.count_tokens(rows, slot_of_row)
        while sequences.has_too_many_changes:
            self._upload_changes()

        # Run the model: in two calls, where one would be mostly padding.
        options = StepOptions(
            by_layer=any(compute.keeps_cached is not None for compute in computes),
            reweighs=bool(set(_attention_exponents(decodes, computes)) - {1}),
        )
        decodes_only = not computes and not needs.hidden_states and not options.reweighs
        early_computes, main_computes = self._bucketing.split_step(len(decodes.sequence_ids), computes)
        if early_computes:
            self._run_model(Decodes(), early_computes, decodes_only, options)
        hidden, hidden_by_layer = self._run_model(decodes, main_computes, decodes_only, options)
        if not rows:
            return None

        inputs = self._sampling_inputs(rows, slot_of_row, len(decodes.sequence_ids))
        bucket = len(inputs[0])
        masks = self._upload_masks(rows, bucket) if needs.token_masks else self._open_masks[bucket]
        sampled, logits = self._sample(hidden, masks, inputs, needs.random, needs.truncates)
        top = self._top_tokens(logits, inputs, penalize=False) if needs.top_logprobs else None
        beam_candidates = self._top_tokens(logits, inputs, penalize=True) if needs.beam_candidates else None
        needs_logits = needs.logits or any(compute.scoring for compute in computes)
        hidden_states = hidden_by_layer if needs.hidden_states else None
        return StepOutputs(sampled, top, beam_candidates, logits if needs_logits else None, hidden_states)

    def warmup_calls(self, tokens: int, wanted: StepOptions) -> list[Callable[[], object]]:
        """Return a call on padding alone for each executable that steps of up to `tokens` tokens can need."""
        bucketing = self._bucketing
        model = self._runner.model_without_layers
        calls: list[Callable[[], object]] = [self._upload_changes]
        for options in product(*(sorted({False, is_wanted}) for is_wanted in wanted)):
            run_step = partial(self._run_model, Decodes(), [], False, StepOptions(*options))
            calls += [partial(run_step, bucket) for bucket in bucketing.steps.up_to(tokens)]
        run_decodes = partial(self._run_model, Decodes(), [], True, StepOptions())
        calls += [partial(run_decodes, bucket) for bucket in bucketing.decodes.up_to(tokens)]
        max_outputs = self._runner.limits.max_outputs
        hidden = model.parallel.device_put(np.zeros((max_outputs, model.config.hidden), model.dtype), jax.P())
        for bucket in bucketing.outputs.up_to(tokens):
            inputs = self._sampling_inputs([], np.zeros(0, np.int32), decode_count=0, min_bucket=bucket)
            sample = partial(self._sample, hidden, self._open_masks[bucket], inputs)
            calls += [partial(sample, random, truncates) for random, truncates in SAMPLERS]
            logits = model.parallel.device_put(np.zeros((bucket, model.config.vocabulary), np.float32), jax.P())
            calls.append(partial(self._top_tokens, logits, inputs, penalize=False))
        return calls

    def _upload_changes(self) -> None:
        """Upload changes to the sequence tables ahead of a step, which has room for only so many."""
        sequences = self.sequences
        call = self._executables.get(programs.update, len(sequences), (sequences.device_tables,), sequences.changes())
        with uninterrupted():  # the call consumes the old tables
            sequences.mark_uploaded(call())

    def _run_model(
        self,
        decodes: Decodes,
        computes: Sequence[Compute],
        decodes_only: bool,
        options: StepOptions,
        min_bucket: int = 0,
    ) -> programs.HiddenStates:
        """Pad the rows to a bucket, and launch `programs.step`, or with `decodes_only` the leaner `programs.decode`."""
        runner = self._runner
        sequences = self.sequences
        max_outputs = runner.limits.max_outputs
        tokens = len(decodes.sequence_ids) + sum(len(compute.positions) for compute in computes)
        if decodes_only:
            bucket = self._bucketing.pad(self._bucketing.decodes, tokens, min_bucket)
            batch = self._make_batch(decodes, computes, tokens=bucket, sequences=bucket, outputs=bucket)
        else:
            bucket = self._bucketing.pad(self._bucketing.steps, tokens, min_bucket)
            batch = self._make_batch(decodes, computes, tokens=bucket, sequences=len(sequences), outputs=max_outputs)
        if options.by_layer:
            batch = replace(batch, keeps_cached=self._keeps_cached(len(decodes.sequence_ids), computes, bucket))
        if options.reweighs:
            exponents = np.array(_attention_exponents(decodes, computes), np.float32)
            batch = replace(batch, attention_exponents=pad_rows(exponents, len(batch.page_tables), 1))
        sequence_ids = (*decodes.sequence_ids, *(compute.sequence_id for compute in computes))
        sequence_slots = padded([sequences.slot_by_sequence[id] for id in sequence_ids], len(batch.page_tables), 0)

        on_device = (runner.model, runner.pool, sequences.device_tables)
        from_host = (batch, sequence_slots, sequences.changes())
        if decodes_only:
            call = self._executables.get(programs.decode, bucket, on_device, from_host, outputs=max_outputs)
        else:
            call = self._executables.get(programs.step, bucket, on_device, from_host, options=options)
        with uninterrupted():  # the call consumes the old pool and tables
            hidden_states, runner.pool, tables = call()
            sequences.mark_uploaded(tables)
        return hidden_states

    def _make_batch(
        self, decodes: Decodes, computes: Sequence[Compute], tokens: int, sequences: int, outputs: int
    ) -> Batch:
        """Lay the rows end to end, padded to these sizes. The page tables stay empty, since the device has them."""
        decode_count = len(decodes.sequence_ids)
        # For each decode this is `tokens[position]`, with no loop in Python.
        ids = padded(list(map(np.ndarray.item, decodes.tokens, decodes.positions)), tokens, 0)
        positions = padded(decodes.positions, tokens, 0)
        sequence_of_row = padded(np.arange(decode_count), tokens, sequences)
        output_rows = list(range(decode_count))
        start = decode_count
        for sequence, compute in enumerate(computes, decode_count):
            stop = start + len(compute.positions)
            ids[start:stop] = compute.tokens[compute.positions]
            positions[start:stop] = compute.positions
            sequence_of_row[start:stop] = sequence
            output_rows += range(stop - compute.outputs, stop)
            start = stop
        all_metadata = (*decodes.metadata, *(compute.sampling_metadata for compute in computes))
        adapters = [metadata.adapter for metadata in all_metadata]
        adapter_slots = padded(self._runner.bank.ensure_loaded(adapters), sequences, NO_ADAPTER)
        page_tables = np.zeros((sequences, 0), np.int32)
        return Batch(ids, positions, sequence_of_row, page_tables, padded(output_rows, outputs, tokens), adapter_slots)

    def _keeps_cached(self, decode_count: int, computes: Sequence[Compute], tokens: int) -> np.ndarray:
        """Return `Batch.keeps_cached` for the rows that `_make_batch` lays out."""
        keeps_cached = np.zeros((self._runner.model.config.layers, tokens), bool)
        start = decode_count
        for compute in computes:
            stop = start + len(compute.positions)
            if compute.keeps_cached is not None:
                keeps_cached[:, start:stop] = compute.keeps_cached[:, compute.positions]
            start = stop
        return keeps_cached

    def _sampling_inputs(
        self, rows: Sequence[OutputRow], slot_of_row: np.ndarray, decode_count: int, min_bucket: int = 0
    ) -> SamplingInputs:
        """Gather each row's sampling parameters. The first rows are the decodes, which are never inside a prompt."""
        slot_of_row = padded(slot_of_row, self._bucketing.outputs.fit(max(len(rows), min_bucket)), 0)
        records = self.sequences.sampling_records.take(slot_of_row)
        records["position"][: len(rows)] = [row.position for row in rows]
        for index, row in enumerate(rows[decode_count:], decode_count):
            if row.in_prompt:
                records["forced_token"][index] = row.tokens[row.position + 1]
        return records.view(np.int32).reshape(len(slot_of_row), -1), slot_of_row

    def _upload_masks(self, rows: Sequence[OutputRow], bucket: int) -> jax.Array:
        model = self._runner.model_without_layers
        return model.parallel.device_put(stack_token_masks(rows, bucket, model.config.vocabulary), jax.P())

    def _sample(
        self, hidden: jax.Array, masks: jax.Array, inputs: SamplingInputs, random: bool, truncates: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Launch `programs.sample`, and return the sampled tokens and the logits."""
        on_device = (self._runner.model_without_layers, hidden, self.sequences.device_tables.token_counts, masks)
        bucket = len(inputs[0])
        return self._executables.get(programs.sample, bucket, on_device, inputs, random=random, truncates=truncates)()

    def _top_tokens(self, logits: jax.Array, inputs: SamplingInputs, penalize: bool) -> TopTokens:
        on_device = (logits, self.sequences.device_tables.token_counts)
        return self._executables.get(programs.top_tokens, len(logits), on_device, (*inputs, np.array(penalize)))()


def _attention_exponents(decodes: Decodes, computes: Sequence[Compute]) -> list[float]:
    """Return the exponent of each of a step's sequences."""
    all_metadata = (*decodes.metadata, *(compute.sampling_metadata for compute in computes))
    return list(map(attrgetter("attention_exponent"), all_metadata))
