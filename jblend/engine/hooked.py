"""Ask a method's encoder and transform what a request needs of them, and check their answers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from jaxtyping import Bool

from jblend import errors
from jblend.errors import JblendError
from jblend.hooks import Encoder, Method, Transform
from jblend.messages.plan import read_only
from jblend.messages.request import Edit
from jblend.selectors import Selector
from jblend.text.prompt import TokenIds, TokenPrompt

ExtraTokens = tuple[int, int]  # how many an encoder adds before each chunk, and after it
MAX_EXTRA_TOKENS = 1024
MAX_FEATURES = 4096


class HookChecks(Protocol):
    """Traces a hook for the device, and raises a `JblendError` if that fails."""

    def check_encoder(self, encoder: Encoder, tokens: int, preamble_tokens: int) -> None: ...

    def check_transform(self, transform: Transform, features: int | None) -> None: ...


def extra_tokens_of(encoder: Encoder) -> ExtraTokens:
    with errors.running_users_code(f"the encoder {type(encoder).__name__}"):
        before, after = (
            errors.require_int("extra_tokens", count, 0, MAX_EXTRA_TOKENS) for count in encoder.extra_tokens()
        )
        if (before or after) and not encoder._has_own_encode:
            raise JblendError("it has extra tokens, so it must define encode(model, chunk)")
        return before, after


def with_extra_ids(ids: TokenIds, extra: ExtraTokens) -> TokenIds:
    """Give a chunk's extra tokens the ids of their neighbours, so that no new id meets a repetition penalty."""
    before, after = extra
    return ids[:1] * before + ids + ids[-1:] * after


def with_extra_tokens(prompt: TokenPrompt, extra: ExtraTokens) -> TokenPrompt:
    """Return the prompt with the extra tokens in its chunks, and the ends of its rounds moved to match."""
    if not any(extra):
        return prompt
    starts = [start for start, stop in prompt.chunk_spans if start < stop]
    return replace(
        prompt,
        chunks=tuple(with_extra_ids(ids, extra) for ids in prompt.chunks),
        round_ends=tuple(end + sum(extra) * bisect_left(starts, end) for end in prompt.round_ends),
        sources=tuple(source._replace(ids=with_extra_ids(source.ids, extra)) for source in prompt.sources),
    )


def extra_token_mask(prompt: TokenPrompt, extra: ExtraTokens) -> Bool[np.ndarray, " chunk_tokens"] | None:
    """Mark the extra tokens of a prompt that has them already."""
    if not any(extra):
        return None
    before, after = extra
    by_chunk = [
        np.pad(np.zeros(len(ids) - before - after, bool), extra, constant_values=True) for ids in prompt.chunks if ids
    ]
    return np.concatenate(by_chunk)


def refuse_passes_over_extra_tokens(selector: Selector) -> None:
    """Refuse a selector that would run the chunks' ids through the model, as extra tokens have none."""
    needs = selector.needs()
    if selector.ratio > 0 and (needs.drift or (needs.attention is not None and 0 < needs.digest < 1)):
        raise JblendError(
            "an encoder's extra tokens cannot be computed from ids, so they go with no drift pass and no digest; "
            "take a selector such as QCFuse(ratio, digest=1.0)"
        )


def attention_exponent_of(method: Method) -> float:
    """Return the exponent of a method's transform. The probe's mask marks the reused keys, so no probe can run."""
    if method.transform is None:
        return 1.0
    with errors.running_users_code(f"the transform {type(method.transform).__name__}"):
        exponent = errors.require_positive("attention_exponent", method.transform.attention_exponent())
    needs = method.selector.needs()
    if exponent != 1 and method.selector.ratio > 0 and (needs.drift or needs.attention is not None):
        raise JblendError(
            f"the transform {type(method.transform).__name__} has an attention exponent, so it goes only with a "
            "selector that needs no probe and no drift, such as EPIC"
        )
    return exponent


def make_edit(transform: Transform, prompt: TokenPrompt, detokenize: Callable[[Sequence[int]], str]) -> Edit:
    """Compute a transform's features for a prompt."""
    with errors.running_users_code(f"the transform {type(transform).__name__}"):
        features = transform.features(prompt, detokenize)
        if features is None:
            return Edit(transform, None)
        features = np.asarray(features, np.float32)
        tokens = sum(map(len, prompt.chunks))
        if features.ndim != 2 or len(features) != tokens or not 0 < features.shape[1] <= MAX_FEATURES:
            raise errors.invalid_value("the shape of its features", f"({tokens}, 1 to {MAX_FEATURES})", features.shape)
        if not np.isfinite(features).all():
            raise JblendError("its features are not all finite")
        return Edit(transform, read_only(features))
