"""Answers in OpenAI's forms. A whole reply is made of the very deltas that a stream sends one by one."""

import asyncio
import codecs
import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, astuple
from typing import Any

from jblend.messages.completion import Usage
from jblend.server.bodies import ChatBody, CompletionBody, Generation
from jblend.server.jobs import Delta, Job, Token
from jblend.server.refusal import Refusal
from jblend.text.tokenizer import Tokenizer

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


class Reply:
    def __init__(self, job: Job, body: Generation, model: str, tokenizer: Tokenizer, prefix: str, kind: str) -> None:
        self._job, self._tokenizer = job, tokenizer
        self._usage_apart = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self._choices = len(job.requests) * body.n

    async def whole(self, deltas: Sequence[Delta]) -> str:
        return self._text([await self._written(each) for each in deltas], self._usage())

    async def events(self) -> AsyncIterator[str]:
        """The usage comes in a chunk of its own if that was asked for, and otherwise in the last one."""
        event, left, last = "data: {}\n\n".format, self._choices, []
        try:
            async for delta in self._job.deltas():
                choice, left = await self._written(delta), left - bool(delta.finish_reason)
                if left or self._usage_apart:
                    yield event(self._text([choice]))
                else:
                    last = [choice]
            yield event(self._text(last, self._usage()))
        except Refusal as refusal:  # the status has gone out
            yield event(_json(refusal.body))
        yield event("[DONE]")

    async def _written(self, delta: Delta) -> str:
        """Other clients get a turn after each choice, and during a long one."""
        if len(delta.prompt) + len(delta.tokens) > 256:
            encoder = json.JSONEncoder(separators=(",", ":"))  # in pieces, since `dumps` lets no other thread run
            return await asyncio.to_thread(lambda: "".join(encoder.iterencode(self._choice(delta))))
        await asyncio.sleep(0)
        return _json(self._choice(delta))

    def _text(self, choices: Sequence[str], usage: Json | None = None) -> str:
        head = _json(self._head | ({"usage": usage} if usage else {}))
        return f'{head[:-1]},"choices":[{",".join(choices)}]}}'

    def _choice(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        return usage(self._job)

    def _name(self, id: int) -> str:
        """Part of a character is spelled in bytes, so that different tokens have different names."""
        try:
            return self._tokenizer.spelling(id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{each:02x}" for each in self._tokenizer.spelling(id))


class ChatReply(Reply):
    def __init__(self, job: Job, body: ChatBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job, body, model, tokenizer, "chatcmpl", "chat.completion" + ".chunk" * body.stream)
        self._body, self._opened = body, set[int]()

    def _choice(self, delta: Delta) -> Json:
        message = {"content": delta.text} | ({} if delta.choice in self._opened else {"role": "assistant"})
        self._opened.add(delta.choice)
        scored = lambda token: (
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*each) for each in token.top.items()]}
        )
        return {
            "index": delta.choice,
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": list(map(scored, delta.tokens))} if self._body.logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _entry(self, id: int, logprob: float) -> Json:
        return {"token": self._name(id), "logprob": _finite(logprob), "bytes": list(self._tokenizer.spelling(id))}


class CompletionReply(Reply):
    def __init__(self, job: Job, body: CompletionBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job, body, model, tokenizer, "cmpl", "text_completion")
        self._body, self._rulers = body, defaultdict[int, Ruler](Ruler)

    def _choice(self, delta: Delta) -> Json:
        body, tokenizer, echo = self._body, self._tokenizer, ""
        if body.max_tokens == 0:  # the engine makes one token all the same
            delta = delta._replace(text="", tokens=[], finish_reason="length")
        if body.echo and delta.choice not in self._rulers:
            echo = self._echo(delta.choice // body.n)
        ruler, logprobs = self._rulers[delta.choice], None
        if body.logprobs is not None:
            offsets = [ruler.mark(tokenizer.spelling(each.id)) for each in delta.prompt]
            if offsets:  # the echo may lack a BOS, or the space that SentencePiece adds
                offsets, ruler.at = [max(each - ruler.at + len(echo), 0) for each in offsets], len(echo)
            shown = lambda id: b"" if id in tokenizer.controls else tokenizer.spelling(id)
            offsets += [ruler.mark(shown(each.id)) for each in delta.tokens]
            logprobs = self._logprobs(delta.prompt + delta.tokens) | {"text_offset": offsets}
        text = echo + delta.text
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _echo(self, index: int) -> str:
        """What the model saw, without a BOS that the caller did not write."""
        ids, given, bos = self._job.requests[index].prompt.ids, self._body.prompts[index], self._tokenizer.bos
        added = isinstance(given, str) and not given.startswith(self._tokenizer.decode(bos, controls=True))
        return self._tokenizer.decode(ids[len(bos) * added :], controls=True)

    def _logprobs(self, tokens: list[Token]) -> Json:
        def top(token: Token) -> dict[str, float] | None:
            if token.logprob is None:
                return None
            found: dict[str, float] = {}
            for id, logprob in (token.top | {token.id: token.logprob}).items():
                found.setdefault(self._name(id), _finite(logprob))
            return found

        return {
            "tokens": [self._name(each.id) for each in tokens],
            "token_logprobs": [each.logprob and _finite(each.logprob) for each in tokens],
            "top_logprobs": list(map(top, tokens)),
        }

    def _usage(self) -> Json:
        found = usage(self._job)
        unasked = {"completion_tokens": 0, "total_tokens": found["prompt_tokens"]}
        return found | unasked if self._body.max_tokens == 0 else found


class Ruler:
    """Counts the characters in a run of tokens' bytes."""

    def __init__(self) -> None:
        self.at, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def mark(self, spelling: bytes) -> int:
        """Where this token starts."""
        start, self.at = self.at, self.at + len(self._decoder.decode(spelling))
        return start


def usage(job: Job) -> Json:
    """A token that had to be encoded first is not a cached one."""
    parts = asdict(Usage(*map(sum, zip(*map(astuple, job.usages), strict=True))))
    prompt, completion = parts.pop("prompt_tokens"), parts.pop("completion_tokens")
    cached = sum(each.prefix_hit + max(each.reused - each.encoded, 0) for each in job.usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "prompt_tokens_breakdown": parts,
    }


def _json(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _finite(logprob: float) -> float:
    return max(logprob, LEAST_LOGPROB)
