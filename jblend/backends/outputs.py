"""A step's output rows: what the device is told of them, and how what comes back goes into the `PlanResult`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from jblend.messages.completion import RowDetail
from jblend.messages.plan import Compute, Decodes, PlanResult, SamplingMetadata
from jblend.messages.request import Sampling
from jblend.ops.sampling import SAMPLING_RECORD, TopTokens
from jblend.text.grammar import mask_words

NO_PENALTIES = (1, 0, 0)  # repetition, presence and frequency


class OutputRow(NamedTuple):
    """A row of a step that gets logits: the one at `position` of the sequence `tokens`."""

    sequence_id: int
    sampling_metadata: SamplingMetadata
    tokens: Int[np.ndarray, " context"]
    position: int
    scoring: bool = False  # it yields a whole distribution, and no token

    @property
    def in_prompt(self) -> bool:
        """Whether the next token is the prompt's, so that only its log-probability is wanted."""
        return self.position + 1 < self.sampling_metadata.prompt_length


class SamplingNeeds(NamedTuple):
    """What a sequence needs beyond a greedy token; or for a step, what any of its rows does."""

    random: bool
    truncates: bool  # by top-k or top-p
    penalties: bool
    top_logprobs: bool
    beam_candidates: bool
    logits: bool
    hidden_states: bool
    token_masks: bool

    @staticmethod
    def of(metadata: SamplingMetadata) -> "SamplingNeeds":
        sampling = metadata.sampling
        return SamplingNeeds(
            random=sampling.temperature > 0,
            truncates=sampling.temperature > 0 and (bool(sampling.top_k) or sampling.top_p < 1),
            penalties=_penalties(sampling) != NO_PENALTIES,
            top_logprobs=sampling.top_logprobs > 0,
            beam_candidates=sampling.beams > 1,
            logits=sampling.logits,
            hidden_states=bool(sampling.hidden_layers),
            token_masks=metadata.token_mask is not None,
        )


class StepOutputs(NamedTuple):
    """What the host wants of a step's output rows, on the device or downloaded. What no row asked for is None."""

    sampled: Int[Any, "3 outputs"]  # the fields of `SampledTokens` stacked, with the floats' bits as int32
    top: TopTokens | None  # by the logits alone
    beam_candidates: TopTokens | None  # after the penalties
    logits: Any  # [outputs, vocabulary]
    hidden_states: Any  # [layers, outputs, hidden]


def list_output_rows(decodes: Decodes, computes: Sequence[Compute]) -> list[OutputRow]:
    """Return a step's output rows in the batch's order: the decodes, then the last `outputs` of each compute."""
    rows = list(map(OutputRow, decodes.sequence_ids, decodes.metadata, decodes.tokens, decodes.positions))
    for compute in computes:
        for position in compute.positions[len(compute.positions) - compute.outputs :].tolist():
            rows.append(
                OutputRow(compute.sequence_id, compute.sampling_metadata, compute.tokens, position, compute.scoring)
            )
    return rows


def sampling_record(metadata: SamplingMetadata, vocabulary: int) -> np.ndarray:
    """Return a sequence's record of `SAMPLING_RECORD`, at position 0 and with no forced token."""
    sampling = metadata.sampling
    values = {
        "temperature": sampling.temperature,
        "top_k": min(sampling.top_k or 0, vocabulary),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "penalties": _penalties(sampling),
        "seed": np.array([sampling.seed], "<u8").view("<u4"),
        "branch": metadata.branch,
        "position": 0,
        "forced_token": vocabulary,
        "beam_search": sampling.beams > 1,
    }
    return np.array(tuple(values[name] for name in SAMPLING_RECORD.names or ()), SAMPLING_RECORD)


def stack_token_masks(rows: Sequence[OutputRow], bucket: int, vocabulary: int) -> UInt32[np.ndarray, "bucket words"]:
    """Return the mask of each output row. A row with no grammar allows every token, and so does padding."""
    masks = np.full((bucket, mask_words(vocabulary)), np.iinfo(np.uint32).max, np.uint32)
    for index, row in enumerate(rows):
        if row.sampling_metadata.token_mask is not None:
            masks[index] = row.sampling_metadata.token_mask
    return masks


def store_outputs(result: PlanResult, rows: Sequence[OutputRow], decode_count: int, outputs: StepOutputs) -> None:
    """Put a step's downloaded outputs into `result`. The first `decode_count` rows are the decodes."""
    sampled, top, beam_candidates, logits, hidden_states = outputs
    logprobs, logsumexp = sampled[1:].view(np.float32)
    tokens_and_logprobs = list(zip(sampled[0].tolist(), logprobs.tolist(), strict=True))
    result.decoded.extend(tokens_and_logprobs[:decode_count])
    for index, row in enumerate(rows[decode_count:], decode_count):
        if row.scoring:
            result.distributions.setdefault(row.sequence_id, []).append(logits[index] - logsumexp[index])
        elif row.in_prompt:
            _, logprob = tokens_and_logprobs[index]
            top_logprobs = _top_logprobs(top, index, row.sampling_metadata.sampling.top_logprobs)
            result.prompt_logprobs.setdefault(row.sequence_id, []).append((logprob, top_logprobs))
        else:
            result.tokens[row.sequence_id] = tokens_and_logprobs[index]

    if top is None and beam_candidates is None and logits is None and hidden_states is None:
        return
    for index, row in enumerate(rows):
        sampling = row.sampling_metadata.sampling
        wants_detail = sampling.top_logprobs or sampling.logits or sampling.hidden_layers or sampling.beams > 1
        if wants_detail and not row.in_prompt:
            result.details[row.sequence_id] = RowDetail(
                _top_logprobs(top, index, sampling.top_logprobs),
                logits[index].copy() if sampling.logits else None,
                _hidden_states(hidden_states, index, sampling.hidden_layers),
                _beam_candidates(beam_candidates, index) if sampling.beams > 1 else None,
            )


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def _top_logprobs(top: Any, index: int, count: int) -> dict[int, float] | None:
    if not count:
        return None
    return dict(zip(top.tokens[index, :count].tolist(), top.logprobs[index, :count].tolist(), strict=True))


def _beam_candidates(candidates: Any, index: int) -> list[tuple[int, float, float]]:
    """Return one row of a `TopTokens` as triples of token, score and log-probability."""
    return list(zip(*(column[index].tolist() for column in candidates), strict=True))


def _hidden_states(by_layer: Any, index: int, layers: Sequence[int]) -> Float[np.ndarray, "picked hidden"] | None:
    return by_layer[list(layers), index].astype(np.float32) if layers else None
