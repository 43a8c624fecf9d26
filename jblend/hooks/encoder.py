"""The encoder: how a chunk's KV is made, once, before it is cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jblend import errors
from jblend.config.settings import checked_preamble
from jblend.errors import JblendError
from jblend.hooks.contents import Hook

PROMPTS_PREFIX = "prefix"  # as a preamble, it stands for the tokens before the documents in each prompt


class EncoderInput(NamedTuple):
    """The chunk that `Encoder.encode` gets. Its arrays are traced.

    Attributes:
        ids: The chunk's token ids, with any extra tokens around them, and then padding up to a bucket.
            An extra token has the id of its nearest real neighbour.
        length: How many of `ids` are not padding.
        past: The preamble's `ops.KV`, or None if there is no preamble.
    """

    ids: Any
    length: Any
    past: Any


class Encoder(Hook):
    """The base of all encoders. An encoder makes a chunk's KV, which is then cached and stored.

    A subclass defines `encode`, `preamble`, or both. Its code and its fields are in the chunk's key.

    Example:
        @dataclass(frozen=True)
        class BehindSoftTokens(Encoder):
            tokens: np.ndarray  # [count, hidden]

            def encode(self, model, chunk):
                _, past = ops.prefill(model, None, embeddings=self.tokens)
                return ops.prefill(model, chunk.ids, past=past)[1]
    """

    def preamble(self) -> str | Sequence[int] | None:
        """Return the text that chunks are encoded behind, and whose KV is then dropped.

        That is "neutral", "none", "bos", token ids, or "prefix" for the prompt's own tokens before its documents.
        By default it is None, for the engine's `preamble` setting.
        """
        return None

    def extra_tokens(self) -> tuple[int, int]:
        """Return how many tokens `encode` adds before and after each chunk. By default, none.

        They take positions in the prompt, are cached with the chunk, and are never recomputed.
        """
        return 0, 0

    def trained_for(self) -> bytes | None:
        """Return the hash of the weights that it was trained for, if any. An engine with others then refuses it."""
        return None

    def encode(self, model: Any, chunk: EncoderInput) -> Any:
        """Return an `ops.KV` with a row for each of `chunk.ids`. It runs under `jit`, and under `grad` in training.

        By default this is the model's own KV behind the preamble, which the engine computes in its paged kernels.
        """
        raise NotImplementedError

    @property
    def _has_own_encode(self) -> bool:
        return type(self).encode is not Encoder.encode


@dataclass(frozen=True)
class Preamble(Encoder):
    """Encode chunks as the engine does, behind another preamble than its own.

    Args:
        text: "neutral", "none", "bos", "prefix" or token ids; see `Encoder.preamble`.

    Example:
        cacheblend_as_published = Method(selectors.CacheBlend(0.15), encoder=Preamble("bos"))
    """

    text: str | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", checked_preamble("preamble", self.text, [PROMPTS_PREFIX]))

    def preamble(self) -> str | Sequence[int]:
        return self.text


def preamble_of(encoder: Encoder) -> str | tuple[int, ...] | None:
    """Return what an encoder's `preamble` returns, checked."""
    with errors.running_users_code(f"the encoder {type(encoder).__name__}"):
        preamble = encoder.preamble()
        if preamble is None and not encoder._has_own_encode:
            raise JblendError("it must define encode(model, chunk) or preamble()")
        return None if preamble is None else checked_preamble("preamble", preamble, [PROMPTS_PREFIX])
