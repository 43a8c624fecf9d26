"""What a caller asks for: the sampling parameters, and the checked request that the scheduler runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend import errors
from jblend.config.limits import BuildCall, Limits
from jblend.errors import JblendError
from jblend.hooks import Encoder, Transform
from jblend.profiles import EncodingAdapter
from jblend.selectors import Selector
from jblend.text.answer_options import checked_response_format, checked_tool_choice
from jblend.text.grammar import Grammar
from jblend.text.prompt import TokenIds, TokenPrompt, positions_in
from jblend.text.tool_calls import CallParser

DRIFT_LAYER = 1  # the first whose KV depends on other tokens
MAX_TOP_TOKENS = 128  # how many of a row's best tokens the device lists
MAX_BEAMS = 64  # beams pick their candidates from that list


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of a request: how tokens are chosen, and what is reported of them.

    The penalties apply first. Then temperature 0 is greedy, and any other goes on to top-k, top-p and min-p.
    All but `max_tokens` are given by keyword.

    Attributes:
        max_tokens: The most tokens to generate. An answer also ends where the context does.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Then keep the fewest that have this share of the probability.
        seed: A draw depends only on this, the sample's number and the position. By default it is random.
        stop: A string, or several, that ends the answer and is left out of its text.
        stop_token_ids: Tokens that end the answer as an EOS does, even with `ignore_eos`.
        ignore_eos: Go on after an EOS token.
        min_p: Drop tokens that are less likely than this share of the best one.
        repetition_penalty: Divides a positive logit, and multiplies a negative one, of any token in the prompt or
            the answer. That includes the documents, so it works against quoting them.
        presence_penalty: Subtracted once from the logit of a token that is in the answer.
        frequency_penalty: Subtracted for each time that it is in the answer.
        n: How many samples to draw. With `beams`, how many of the best to return, which by default is all.
        beams: The width of a beam search, up to 64. It takes no temperature.
        length_penalty: A beam's score is its summed log-probability over (its length ** `length_penalty`).
        top_logprobs: Report so many of the likeliest tokens at each place, up to 128.
        prompt_logprobs: Report the log-probabilities of the prompt's tokens. This needs `FullPrefill()` or a
            prompt without documents, and skips the prefix cache.
        logits: Report the logits that each token was chosen from.
        hidden_layers: Report these layers' outputs at the same rows. They count from 0, and the last is before
            the final norm.
        response_format: Holds the answer to JSON: `{"type": "json_object"}`, or
            `{"type": "json_schema", "json_schema": {"schema": ...}}`.
        tool_choice: For a prompt with `tools`: "auto" lets the model choose, "none" reads no calls, "required"
            forces a call, and `{"type": "function", "function": {"name": ...}}` forces one to that tool.
        parallel_tool_calls: Whether an answer may hold several calls.

    Example:
        engine.generate(prompt, Sampling(64, temperature=0.7, top_p=0.9, seed=1, stop="."))
    """

    max_tokens: int = 128
    temperature: float = field(default=0.0, kw_only=True)
    top_k: int | None = field(default=None, kw_only=True)
    top_p: float = field(default=1.0, kw_only=True)
    seed: int | None = field(default=None, kw_only=True)
    stop: str | Sequence[str] = field(default=(), kw_only=True)
    ignore_eos: bool = field(default=False, kw_only=True)
    min_p: float = field(default=0.0, kw_only=True)
    repetition_penalty: float = field(default=1.0, kw_only=True)
    presence_penalty: float = field(default=0.0, kw_only=True)
    frequency_penalty: float = field(default=0.0, kw_only=True)
    n: int | None = field(default=None, kw_only=True)
    beams: int = field(default=1, kw_only=True)
    length_penalty: float = field(default=1.0, kw_only=True)
    top_logprobs: int = field(default=0, kw_only=True)
    prompt_logprobs: bool = field(default=False, kw_only=True)
    logits: bool = field(default=False, kw_only=True)
    hidden_layers: Sequence[int] = field(default=(), kw_only=True)
    stop_token_ids: Sequence[int] = field(default=(), kw_only=True)
    response_format: Mapping[str, Any] | None = field(default=None, kw_only=True, hash=False)
    tool_choice: str | Mapping[str, Any] = field(default="auto", kw_only=True, hash=False)
    parallel_tool_calls: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        errors.require_int("max_tokens", self.max_tokens, 1)
        errors.require_finite("temperature", self.temperature, 0, 1e6)
        errors.require_finite("top_p", self.top_p, 0, 1)
        errors.require_finite("min_p", self.min_p, 0, 1)
        errors.require_finite("repetition_penalty", self.repetition_penalty, 0.01, 100)
        errors.require_finite("presence_penalty", self.presence_penalty, -100, 100)
        errors.require_finite("frequency_penalty", self.frequency_penalty, -100, 100)
        errors.require_finite("length_penalty", self.length_penalty, -10, 10)
        errors.require_int("top_logprobs", self.top_logprobs, 0, MAX_TOP_TOKENS)
        for name in ("ignore_eos", "prompt_logprobs", "logits", "parallel_tool_calls"):
            errors.require_bool(name, getattr(self, name))
        is_beam_search = errors.require_int("beams", self.beams, 1, MAX_BEAMS) > 1
        if self.n is not None:
            errors.require_int("n", self.n, 1)
            if is_beam_search and self.n > self.beams:
                raise JblendError(f"n is {self.n}, and {self.beams} beams give only so many answers")
        if is_beam_search and self.temperature:
            raise JblendError("beam search draws nothing at random, so it takes no temperature")
        layers = errors.require_list("hidden_layers", self.hidden_layers, "layers")
        checked_layers = tuple(errors.require_int("a hidden layer", layer) for layer in layers)
        object.__setattr__(self, "hidden_layers", checked_layers)
        if self.top_k is not None:
            errors.require_int("top_k", self.top_k)
        if self.seed is not None and errors.require_int("seed", self.seed) >= 2**64:
            raise errors.invalid_value("seed", "below 2**64", self.seed)
        object.__setattr__(self, "stop", _checked_stop_strings(self.stop))
        stop_token_ids = () if self.stop_token_ids is None else self.stop_token_ids
        object.__setattr__(self, "stop_token_ids", errors.require_token_ids("stop_token_ids", stop_token_ids))
        object.__setattr__(self, "response_format", checked_response_format(self.response_format))
        object.__setattr__(self, "tool_choice", checked_tool_choice(self.tool_choice))


def _checked_stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    listed = errors.require_list("stop", (stop,) if isinstance(stop, str) else stop, "strings")
    strings = tuple(errors.require_text("a stop string", string) for string in listed)
    if "" in strings:
        raise errors.invalid_value("a stop string", "at least one character", "")
    return strings


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter: its A and its scaled B, by layer and projection. `key` is a hash of them."""

    key: bytes
    matrices: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Chunk:
    """A document in a prompt, or a piece of one, whose KV is encoded alone and cached."""

    start: int  # its position in this prompt
    ids: TokenIds  # all that its cached KV has
    rows: range  # those of `ids` that the prompt has: all of them, or a slice that was found
    key: bytes  # of its KV in the chunk cache
    preamble: TokenIds
    preamble_length: int  # it is encoded behind so many tokens of `preamble`
    digest_size: int  # its digest is so many of its tokens, which are all of it that a probe sees
    digest_key: bytes | None  # of the ranking that picks those; None if the digest needs no ranking
    adapter: Adapter | None
    encoder: Encoder | None = field(default=None, compare=False)  # one with an `encode` of its own; it is in `key`
    index: int = 0  # among the prompt's chunks
    first_token: int = 0  # the number of its first token among all of the prompt's chunk tokens
    context: TokenIds = ()  # its document's earlier tokens, which are encoded between the preamble and it
    is_stored: bool = True  # if not, its KV is never written to the tiers below the device
    encoding_adapter: EncodingAdapter | None = field(default=None, compare=False)  # it is in `key`

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)

    def build_calls(self, limits: Limits, is_digest: bool) -> tuple[BuildCall, ...]:
        """Return the calls that encode it, or digest it. An encoder takes the whole chunk in one.

        The calls for its context come first, and have rows below 0. So its own start a block, as the cache keeps them.
        """
        tokens = range(len(self.ids))
        if is_digest:
            return limits.build_calls(len(tokens), is_digest)
        if self.encoder:
            return (BuildCall(tokens, tokens),)
        size = len(self.context)
        pieces = (call.rows for call in limits.build_calls(size, is_digest))
        context_calls = (BuildCall(tokens, range(rows.start - size, rows.stop - size)) for rows in pieces)
        return (*context_calls, *limits.build_calls(len(tokens), is_digest))


@dataclass(frozen=True)
class Round:
    """The chunks that are selected together, by the text that follows them up to the next turn of the assistant.

    A prompt that is no conversation is one round. The last round ends with the prompt, and may have no chunks.
    """

    number: int  # from 0
    chunks: tuple[Chunk, ...]  # those whose cached KV is reused
    spans: tuple[tuple[int, int], ...]  # the (start, stop) positions of the prompt's chunks, blank ones too
    tokens: slice  # its rows in the arrays that have one for each chunk token
    question: range  # the positions whose attention the probe measures
    end: int
    key: bytes | None = None  # of its blended KV, given all that stands before it. Without one, none is shared.

    @property
    def start(self) -> int:
        return self.spans[0][0]

    @property
    def stop(self) -> int:
        return self.spans[-1][1]

    def gap_start(self, chunk: Chunk) -> int:
        """Return where the gap before one of its chunks starts. Without a gap, that is where the chunk does."""
        return max((other.stop for other in self.chunks if other.index < chunk.index), default=self.start)

    @cached_property
    def positions(self) -> Int[np.ndarray, " chunk_tokens"]:
        """The positions of its chunk tokens."""
        return positions_in(self.spans)

    @cached_property
    def gaps(self) -> Int[np.ndarray, " gap_tokens"]:
        """The positions between its chunks."""
        return positions_in([(stop, start) for (_, stop), (start, _) in pairwise(self.spans) if stop < start])


class Edit(NamedTuple):
    """A transform, with the features that it has computed for some chunk tokens."""

    transform: Transform
    features: Float[np.ndarray, "tokens features"] | None

    @property
    def feature_count(self) -> int | None:
        return None if self.features is None else self.features.shape[1]

    def of_rows(self, rows: slice) -> "Edit":
        return self if self.features is None else Edit(self.transform, self.features[rows])


@dataclass(frozen=True)
class Request:
    """A tokenized and checked prompt, with all that the scheduler needs to run it."""

    prompt: TokenPrompt
    sampling: Sampling  # with its seed, and with no more `max_tokens` than the context leaves
    selector: Selector
    probed_layers: tuple[int, ...]  # at which the selector wants the question's attention
    chunks: tuple[Chunk, ...]  # those whose cached KV is reused: none under full prefill
    rounds: tuple[Round, ...] = ()  # at least one, once the input processor is done
    measures_drift: bool = False  # placing a chunk also recomputes its KV at `DRIFT_LAYER`, to see how it changes
    edits: tuple[Edit, ...] = field(default=(), compare=False)  # made in this order as its chunks are placed
    # The probe's weights for the whole question, and for its ending. By default, the mean over the whole question.
    head_weights: Float[np.ndarray, "2 probed_layers heads"] | None = field(default=None, compare=False)
    takes_max: bool = False  # the probe takes the maximum over heads and queries instead
    staleness: Float[np.ndarray, " chunk_tokens"] | None = field(default=None, compare=False)  # for the selector
    is_extra: Bool[np.ndarray, " chunk_tokens"] | None = field(default=None, compare=False)  # an encoder added it
    model_layers: int = 1
    attention_exponent: float = 1.0  # see `Transform.attention_exponent`
    generates: bool = True  # False if it only scores its continuations
    # Continuations to score after the answer, one by one over the prompt's KV. None is the answer itself.
    continuations: tuple[TokenIds | None, ...] = ()
    encode_only: bool = False  # it ends as soon as its chunks are in the chunk cache
    adapter: Adapter | None = None
    grammar: Grammar | None = field(default=None, compare=False)  # that its answers must follow
    call_parser: CallParser | None = None  # finds the tool calls in its answers
    inspected: bool = False  # it keeps all its pages, even once it has ended, until its KV has been read
    # In seconds since the epoch, and from before its documents were looked up. The store compares it with removals.
    created_at: float = field(default=0.0, compare=False)

    @cached_property
    def chunk_keys(self) -> frozenset[bytes]:
        return frozenset(chunk.key for chunk in self.chunks)

    @cached_property
    def keys(self) -> frozenset[bytes]:
        """The cache keys of its chunks' KV and of their rankings."""
        return self.chunk_keys.union(chunk.digest_key for chunk in self.chunks if chunk.digest_key)

    def needs_probe(self, round: Round) -> bool:
        """Say whether a round's selection is made from its question's attention."""
        return bool(round.chunks and self.probed_layers and round.question and self.selector.ratio > 0)

    @property
    def max_slots(self) -> int:
        """The KV slots of its longest sequence. An answer's last token is never fed back, so it takes none."""
        longest_answer = max([self.sampling.max_tokens, *(len(ids or ()) for ids in self.continuations)])
        return len(self.prompt.ids) + longest_answer - 1

    @property
    def initial_slots(self) -> int:
        """The tokens that must have slots at the same time, however short the sliding windows are."""
        return self.max_slots if self.continuations or self.inspected else len(self.prompt.ids)

    @property
    def branches(self) -> int:
        """How many sequences go on from its prompt: its beams, or its samples."""
        return self.sampling.beams if self.sampling.beams > 1 else self.sampling.n or 1

    def peak_pages(self, limits: Limits) -> int:
        """Return the most pages that it can hold at once."""
        return limits.peak_pages(self.initial_slots, self.max_slots, self.branches)
