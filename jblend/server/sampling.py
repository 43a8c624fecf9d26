"""Turn the sampling fields of a request's body into `Sampling`, within the server's limits."""

from bisect import bisect_right

from jblend.config.limits import Limits
from jblend.errors import JblendError
from jblend.messages.request import Request, Sampling
from jblend.server.api_error import APIError
from jblend.server.generation_config import GenerationConfig
from jblend.server.protocol import ChatBody, CompletionBody, GenerationBody

DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI's
MAX_LOGPROBS = 2**20  # in one response. Each takes a few hundred bytes while it is written.
# Where a body has one of these, `Sampling` has it under the same name, with the same meaning.
SAMPLING_FIELDS = {
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos", "n",
    "stop_token_ids", "response_format", "tool_choice", "parallel_tool_calls",
}  # fmt: skip


class SamplingReader:
    """Reads a body's sampling. What it leaves out comes from the generation config, or else is OpenAI's default."""

    def __init__(self, limits: Limits, max_answer_tokens: int | None, generation_config: GenerationConfig) -> None:
        self._limits = limits
        self._max_answer_tokens = max_answer_tokens or limits.context
        self._defaults = generation_config.sampling_defaults()
        self._default_max_tokens = generation_config.max_new_tokens

    def for_chat(self, body: ChatBody, prompt_size: int) -> Sampling:
        if body.top_logprobs and not body.logprobs:
            raise JblendError("top_logprobs needs logprobs to be true")
        max_tokens = body.max_completion_tokens or body.max_tokens or self._longest_answer(body, prompt_size)
        return self._sampling(body, max_tokens, body.top_logprobs, prompt_logprobs=False)

    def for_completion(self, body: CompletionBody) -> Sampling:
        default_tokens = min(self._default_max_tokens or DEFAULT_COMPLETION_TOKENS, self._max_answer_tokens)
        max_tokens = default_tokens if body.max_tokens is None else max(body.max_tokens, 1)  # the engine takes no 0
        scores_prompt = body.echo and body.logprobs is not None
        return self._sampling(body, max_tokens, body.logprobs or 0, scores_prompt)

    def _sampling(self, body: GenerationBody, max_tokens: int, top_logprobs: int, prompt_logprobs: bool) -> Sampling:
        if max_tokens > self._max_answer_tokens:
            message = f"max_tokens is over this server's limit of {self._max_answer_tokens:,}"
            raise APIError(400, message, param="max_tokens")
        left_out = self._defaults.keys() - body.model_fields_set
        body = body.model_copy(update={name: self._defaults[name] for name in left_out})
        stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop or []
        return Sampling(
            max_tokens,
            top_k=body.top_k if body.top_k > 0 else None,
            seed=None if body.seed is None else body.seed % 2**64,  # OpenAI's seeds may be negative
            stop=[text for text in stop_strings if text],
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
            **{name: value for name, value in body if name in SAMPLING_FIELDS},
        )

    def _longest_answer(self, body: ChatBody, prompt_size: int) -> int:
        """Return the greatest length at which `n` answers fit in the KV pool, and stay within `MAX_LOGPROBS`."""

        def pages_needed(answer_size: int) -> int:
            return self._limits.peak_pages(prompt_size, prompt_size + answer_size - 1, body.n)

        max_tokens = bisect_right(range(1, self._max_answer_tokens + 1), self._limits.pages, key=pages_needed)
        if body.logprobs:
            max_tokens = min(max_tokens, MAX_LOGPROBS // (body.n * (body.top_logprobs + 1)))
        return max(min(max_tokens, self._default_max_tokens or max_tokens), 1)


def check_logprob_count(requests: list[Request]) -> None:
    """Refuse requests whose response could hold more than `MAX_LOGPROBS`."""
    count = 0
    for request in requests:
        sampling = request.sampling
        scored_tokens = sampling.max_tokens + (len(request.prompt.ids) if sampling.prompt_logprobs else 0)
        count += scored_tokens * request.branches * (sampling.top_logprobs + 1)
    if count > MAX_LOGPROBS:
        raise JblendError(
            f"the reply could hold {count:,} log-probabilities, over the limit of {MAX_LOGPROBS:,}; lower max_tokens, "
            "or ask for fewer"
        )
