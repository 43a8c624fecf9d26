"""Write a request's deltas in OpenAI's formats. A full response is made of the same deltas that a stream sends."""

import asyncio
import codecs
import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import fields
from typing import Any

from jblend.engine import TokenLogprobs
from jblend.messages.completion import Usage
from jblend.server.api_error import APIError
from jblend.server.protocol import ChatBody, CompletionBody, GenerationBody
from jblend.server.request_state import Delta, RequestState
from jblend.server.reuse import cached_tokens
from jblend.text.stream import where_answer_starts
from jblend.text.tokenizer import REPLACEMENT_CHARACTER, Tokenizer
from jblend.text.tool_calls import ToolCall

Json = dict[str, Any]
MIN_LOGPROB = -9999.0  # JSON has no minus infinity
MAX_TOKENS_ON_EVENT_LOOP = 256  # a longer delta is serialized in a thread


class ResponseWriter:
    """Writes the response to one request, in full or as a stream. A subclass gives the format of a choice."""

    def __init__(self, state: RequestState, body: GenerationBody, tokenizer: Tokenizer, header: Json) -> None:
        self._state = state
        self._tokenizer = tokenizer
        self._header = header
        self._usage_in_own_chunk = bool(body.stream_options and body.stream_options.include_usage)

    async def full_response(self) -> str:
        """Wait for the request to end, and return the JSON of its response."""
        deltas = [delta async for delta in self._state.deltas()]
        return self._serialize_response([await self._serialize_choice(delta) for delta in deltas], self._usage())

    async def stream_events(self) -> AsyncIterator[str]:
        """Yield a server-sent event for each delta. The usage goes with the last, or after it if that was asked for."""
        unfinished_choices = self._state.num_choices
        held_for_usage = []
        try:
            async for delta in _one_call_at_a_time(self._state.deltas()):
                choice = await self._serialize_choice(delta)
                if delta.finish_reason:
                    unfinished_choices -= 1
                if unfinished_choices or self._usage_in_own_chunk:
                    yield _event(self._serialize_response([choice]))
                else:
                    held_for_usage = [choice]
            yield _event(self._serialize_response(held_for_usage, self._usage()))
        except APIError as error:  # the status has already gone out as 200
            yield _event(_compact_json(error.to_json()))
        yield _event("[DONE]")

    async def _serialize_choice(self, delta: Delta) -> str:
        """Return the JSON of one choice. Other clients get a turn at each choice, and during a long one."""
        if len(delta.prompt_tokens) + len(delta.tokens) > MAX_TOKENS_ON_EVENT_LOOP:
            encoder = json.JSONEncoder(separators=(",", ":"))  # in pieces, since `dumps` would hold the GIL throughout
            return await asyncio.to_thread(lambda: "".join(encoder.iterencode(self._choice(delta))))
        await asyncio.sleep(0)
        return _compact_json(self._choice(delta))

    def _serialize_response(self, choices: Sequence[str], usage: Json | None = None) -> str:
        """Return the JSON of a response, or of a stream's chunk, around `choices` that are already JSON."""
        unclosed_header = _compact_json(self._header | ({"usage": usage} if usage else {})).removesuffix("}")
        return unclosed_header + ',"choices":[' + ",".join(choices) + "]}"

    def _choice(self, delta: Delta) -> Json:
        """Return the entry of `choices` for a delta. It is called once for each delta, in order."""
        raise NotImplementedError

    def _usage(self) -> Json:
        """Add up the engine requests' usage."""
        usages = self._state.usages
        totals = {field.name: sum(getattr(usage, field.name) for usage in usages) for field in fields(Usage)}
        prompt_tokens = totals.pop("prompt_tokens")
        completion_tokens = totals.pop("completion_tokens")
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(map(cached_tokens, usages))},
            "prompt_tokens_breakdown": totals,
        }

    def _token_text(self, id: int) -> str:
        """Return a token's text. Part of a character is spelled in bytes, so that different tokens read differently."""
        try:
            return self._tokenizer.token_bytes(id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._tokenizer.token_bytes(id))


class ChatResponseWriter(ResponseWriter):
    """The format of `/v1/chat/completions`."""

    def __init__(self, state: RequestState, body: ChatBody, model: str, tokenizer: Tokenizer) -> None:
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(state, body, tokenizer, _new_header("chatcmpl", object_type, model))
        self._body = body
        self._started_choices: set[int] = set()

    def _choice(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(index, call) for index, call in delta.tool_calls.items()]
            message["content"] = delta.text or None
        if delta.choice_index not in self._started_choices:
            self._started_choices.add(delta.choice_index)
            message["role"] = "assistant"
        return {
            "index": delta.choice_index,
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": list(map(self._token_logprobs, delta.tokens))} if self._body.logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _tool_call(self, index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entry = {"id": call.id, "type": "function", "function": function}
        return {"index": index} | entry if self._body.stream else entry

    def _token_logprobs(self, token: TokenLogprobs) -> Json:
        assert token.logprob is not None, "a chat does not score its prompt"
        top_entries = [self._logprob_entry(id, logprob) for id, logprob in token.top.items()]
        return self._logprob_entry(token.id, token.logprob) | {"top_logprobs": top_entries}

    def _logprob_entry(self, id: int, logprob: float) -> Json:
        return {
            "token": self._token_text(id),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(id)),
        }


class CompletionResponseWriter(ResponseWriter):
    """The format of `/v1/completions`. With `max_tokens=0` the engine still makes one token, which is hidden here."""

    def __init__(self, state: RequestState, body: CompletionBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(state, body, tokenizer, _new_header("cmpl", "text_completion", model))
        self._body = body
        self._started_choices: set[int] = set()
        self._offsets_by_choice: dict[int, TextOffsets] = defaultdict(TextOffsets)

    def _choice(self, delta: Delta) -> Json:
        if self._body.max_tokens == 0:
            delta = delta._replace(text="", tokens=[], finish_reason="length")
        echo = ""
        if self._body.echo and delta.choice_index not in self._started_choices:
            self._started_choices.add(delta.choice_index)
            echo = self._echoed_prompt(delta)
        return {
            "index": delta.choice_index,
            "text": echo + delta.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(delta, len(echo)),
            "finish_reason": delta.finish_reason,
        }

    def _echoed_prompt(self, first_delta: Delta) -> str:
        """Return the text that the model saw, without a BOS that the client did not write."""
        tokenizer = self._tokenizer
        prompt_index = first_delta.choice_index // self._body.n
        ids = self._state.engine_requests[prompt_index].prompt.ids
        client_prompt = self._body.prompts[prompt_index]
        bos_text = tokenizer.decode(tokenizer.bos, keep_special=True)
        if isinstance(client_prompt, str) and not client_prompt.startswith(bos_text):
            ids = ids[len(tokenizer.bos) :]
        text = tokenizer.decode(ids, keep_special=True)
        if not text.endswith(REPLACEMENT_CHARACTER) or isinstance(client_prompt, str):
            return text
        # The ids end inside a character. If the answer finishes it, or still may, it is part of the answer's text.
        if not first_delta.text and not first_delta.finish_reason:
            return text.rstrip(REPLACEMENT_CHARACTER)
        whole = tokenizer.decode([*ids, *(token.id for token in first_delta.tokens)], keep_special=True)
        return text[: where_answer_starts(text, whole)]

    def _logprobs(self, delta: Delta, echo_length: int) -> Json:
        tokens = delta.prompt_tokens + delta.tokens
        return {
            "tokens": [self._token_text(token.id) for token in tokens],
            "token_logprobs": [None if token.logprob is None else _finite(token.logprob) for token in tokens],
            "top_logprobs": [self._top_logprobs(token) for token in tokens],
            "text_offset": self._text_offsets(delta, echo_length),
        }

    def _top_logprobs(self, token: TokenLogprobs) -> dict[str, float] | None:
        """Return the most likely tokens and the actual one, by their text. Of two that read alike, the first stays."""
        if token.logprob is None:
            return None
        logprobs_by_text: dict[str, float] = {}
        for id, logprob in (token.top | {token.id: token.logprob}).items():
            logprobs_by_text.setdefault(self._token_text(id), _finite(logprob))
        return logprobs_by_text

    def _text_offsets(self, delta: Delta, echo_length: int) -> list[int]:
        """Return the character of the choice's text at which each of the delta's tokens starts."""
        offsets = self._offsets_by_choice[delta.choice_index]
        starts = [offsets.advance(self._tokenizer.token_bytes(token.id)) for token in delta.prompt_tokens]
        if starts:  # the echo may lack a BOS, or the space that SentencePiece adds
            missing_characters = offsets.position - echo_length
            starts = [max(start - missing_characters, 0) for start in starts]
            offsets.position = echo_length
        for token in delta.tokens:
            is_control = token.id in self._tokenizer.special_ids  # those are left out of an answer's text
            starts.append(offsets.advance(b"" if is_control else self._tokenizer.token_bytes(token.id)))
        return starts

    def _usage(self) -> Json:
        usage = super()._usage()
        if self._body.max_tokens == 0:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage


class TextOffsets:
    """Counts the characters in a run of tokens, where one character may span several of them."""

    def __init__(self) -> None:
        self.position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token_bytes: bytes) -> int:
        """Move past a token, and return the position at which it starts."""
        start = self.position
        self.position += len(self._decoder.decode(token_bytes))
        return start


async def _one_call_at_a_time(deltas: AsyncIterator[Delta]) -> AsyncIterator[Delta]:
    """Give each tool call a delta of its own, before the one that finishes. Some clients read one call a chunk."""
    async for delta in deltas:
        if not delta.tool_calls:
            yield delta
            continue
        empty = delta._replace(text="", tokens=[], finish_reason=None, tool_calls={})
        yield empty._replace(text=delta.text, tokens=delta.tokens)
        for index, call in delta.tool_calls.items():
            yield empty._replace(tool_calls={index: call})
        yield empty._replace(finish_reason=delta.finish_reason)


def _new_header(id_prefix: str, object_type: str, model: str) -> Json:
    """Return the fields that open a response, and every chunk of a stream."""
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": object_type, "created": int(time.time()), "model": model}


def _event(data: str) -> str:
    return f"data: {data}\n\n"


def _compact_json(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _finite(logprob: float) -> float:
    return max(logprob, MIN_LOGPROB)
