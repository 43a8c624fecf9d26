"""What a caller asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.config.limits import Limits
from jblend.errors import JblendError
from jblend.profiles import Learned
from jblend.selectors import Selector
from jblend.text.prompt import TokenIds, TokenPrompt

DRIFT_LAYER = 1  # the first whose KV depends on other tokens
MAX_TOP_TOKENS, MAX_BEAMS = 128, 64  # the best tokens of a row that the device lists; beams pick from those


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and what is reported of them. docs/decoding.md has the details.

    The penalties come first. Then temperature 0 is greedy, and any other goes on to top-k, top-p and min-p.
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
        for name in ("ignore_eos", "prompt_logprobs", "logits"):
            errors.require_bool(name, getattr(self, name))
        searches = errors.require_int("beams", self.beams, 1, MAX_BEAMS) > 1
        if self.n is not None and errors.require_int("n", self.n, 1) > self.beams and searches:
            raise JblendError(f"n is {self.n}, and {self.beams} beams give only so many answers")
        if searches and self.temperature:
            raise JblendError("beam search draws nothing at random, so it takes no temperature")
        layers = errors.require_list("hidden_layers", self.hidden_layers, "layers")
        object.__setattr__(self, "hidden_layers", tuple(errors.require_int("a hidden layer", each) for each in layers))
        if self.top_k is not None:
            errors.require_int("top_k", self.top_k)
        if self.seed is not None and errors.require_int("seed", self.seed) >= 2**64:
            raise errors.invalid_value("seed", "below 2**64", self.seed)
        given = () if self.stop is None else (self.stop,) if isinstance(self.stop, str) else self.stop
        stop = tuple(
            errors.require_text("a stop string", each) for each in errors.require_list("stop", given, "strings")
        )
        if "" in stop:
            raise errors.invalid_value("a stop string", "at least one character", "")
        object.__setattr__(self, "stop", stop)


@dataclass(frozen=True)
class Adapter:
    """LoRA's A and its scaled B, by layer and projection. `key` is a hash of them."""

    key: bytes
    matrices: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Chunk:
    """A chunk of a request. It is encoded `behind` so many tokens of `preamble`; a probe sees `digest` of its own."""

    start: int
    ids: TokenIds
    key: bytes
    preamble: TokenIds
    preamble_length: int
    digest: int
    digest_key: bytes | None  # None where the digest is all or nothing, and so needs no ranking
    adapter: Adapter | None


@dataclass(frozen=True)
class Request:
    """Checked work for the scheduler. `sampling` has its seed, and the `max_tokens` that the context leaves."""

    prompt: TokenPrompt
    sampling: Sampling
    selector: Selector
    layers: tuple[int, ...]  # at which the selector wants the question's attention
    chunks: tuple[Chunk, ...]  # those to reuse: none under full prefill
    drifts: bool = False  # placing a chunk also renews its KV at `DRIFT_LAYER`, and measures the change
    learned: Learned | None = None  # if the selector asks for it, and the profile has it
    features: Float[np.ndarray, "chunk_tokens features"] | None = field(default=None, compare=False)  # with `learned`
    generates: bool = True
    # Continuations to score after the answer, one by one over the prompt's KV. None is the answer itself.
    continuations: tuple[TokenIds | None, ...] = ()
    encode_only: bool = False
    adapter: Adapter | None = None
    inspected: bool = False  # it keeps all its pages, even once it has ended, until its KV has been read

    @cached_property
    def chunk_keys(self) -> frozenset[bytes]:
        return frozenset(chunk.key for chunk in self.chunks)

    @cached_property
    def keys(self) -> frozenset[bytes]:
        """Of its chunks, and of their digests."""
        return self.chunk_keys.union(chunk.digest_key for chunk in self.chunks if chunk.digest_key)

    @property
    def slots(self) -> int:
        """The last token of an answer is never fed back, so it takes none."""
        return (
            len(self.prompt.ids) + max([self.sampling.max_tokens, *(len(ids or ()) for ids in self.continuations)]) - 1
        )

    @property
    def branches(self) -> int:
        """The sequences that go on from its prompt."""
        return self.sampling.beams if self.sampling.beams > 1 else self.sampling.n or 1

    def peak_pages(self, limits: Limits) -> int:
        return limits.peak_pages(self.initial_slots, self.slots, self.branches)

    @property
    def initial_slots(self) -> int:
        """The tokens that must have slots at the same time, however short the windows."""
        return self.slots if self.continuations or self.inspected else len(self.prompt.ids)
