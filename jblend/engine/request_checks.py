"""Refuse a request that is too large for the model, the pool or the host's memory."""

from collections.abc import Sequence

from jblend import errors
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.messages.request import Request
from jblend.text.prompt import TokenIds, TokenPrompt

GIB = 2**30
MAX_OUTPUT_BYTES = 8 * GIB  # of one request's logits and hidden states


def room_after(
    prompt: TokenPrompt, continuations: Sequence[TokenIds | None], config: ModelConfig, limits: Limits
) -> int:
    """Check the ids of a prompt and its continuations, and return how long an answer the context has room for."""
    if not prompt.ids:
        raise JblendError("the prompt has no tokens")
    errors.require_in_vocabulary("the prompt", prompt.ids, config.vocabulary)
    for continuation in continuations:
        errors.require_in_vocabulary("the continuation", continuation or (), config.vocabulary)

    room = limits.context + 1 - len(prompt.ids)  # the answer's last token is never fed back, so it needs no position
    longest = _longest(continuations)
    if room < max(longest, 1):
        size = f"{len(prompt.ids):,} tokens" + (f" and {longest:,} to score" if longest else "")
        raise JblendError(f"the prompt has {size}, over {describe_context(config, limits)}; shorten it")
    return room


def check_outputs(request: Request, config: ModelConfig, limits: Limits) -> None:
    """Refuse samples, log-probabilities, logits or hidden states that the engine cannot give."""
    sampling = request.sampling
    errors.require_in_vocabulary("stop_token_ids", tuple(sampling.stop_token_ids), config.vocabulary)
    if request.branches > limits.max_sequences:
        raise JblendError(
            f"{request.branches:,} samples or beams run at once, and max_sequences is {limits.max_sequences}"
        )
    if sampling.prompt_logprobs and request.chunks:
        raise JblendError(
            "a blend does not compute the positions that it reuses, so they have no log-probabilities; for "
            "prompt_logprobs use selectors.FullPrefill()"
        )
    for layer in sampling.hidden_layers:
        errors.require_int("a hidden layer", layer, most=config.layers - 1)

    floats_per_token = len(sampling.hidden_layers) * config.hidden + (config.vocabulary if sampling.logits else 0)
    output_bytes = 4 * floats_per_token * sampling.max_tokens * request.branches
    if output_bytes > MAX_OUTPUT_BYTES:
        raise JblendError(
            f"its logits and hidden states could take {output_bytes / GIB:,.1f} GiB, over the limit of "
            f"{MAX_OUTPUT_BYTES // GIB}; lower max_tokens"
        )


def check_pages(request: Request, limits: Limits) -> None:
    """Refuse a request that would not fit in the pool even alone."""
    pages = request.peak_pages(limits)
    if pages > limits.pages:
        answers = "an answer" if request.branches == 1 else f"{request.branches} answers"
        longest = max(request.sampling.max_tokens, _longest(request.continuations))
        raise JblendError(
            f"a prompt of {len(request.prompt.ids):,} tokens and {answers} of up to {longest:,} need {pages:,} pages, "
            f"and the pool has {limits.pages:,}; shorten them or raise the `pages` setting"
        )


def describe_context(config: ModelConfig, limits: Limits) -> str:
    """Name the limit on a sequence's length, for a message."""
    name = "the model's context" if limits.context == config.context else "the max_model_len"
    return f"{name} of {limits.context:,}"


def _longest(continuations: Sequence[TokenIds | None]) -> int:
    return max((len(continuation or ()) for continuation in continuations), default=0)
