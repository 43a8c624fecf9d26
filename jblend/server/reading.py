"""Turn a request's body into the engine's requests. This runs beside the engine's thread, and changes nothing."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from jblend import errors
from jblend.engine import InputProcessor
from jblend.errors import JblendError
from jblend.messages.request import Request, Sampling
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import selector_by_name
from jblend.server.bodies import ChatBody, CompletionBody, Document, DocumentsBody, Generation, Message
from jblend.server.options import Options
from jblend.server.refusal import Refusal
from jblend.store.documents import Document as Record
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt, titled

log = logging.getLogger(__name__)
COMPLETION_TOKENS = 16  # OpenAI's default
MOST_LOGPROBS = 2**20  # in one reply. Each takes a few hundred bytes while it is written.


class Reader:
    def __init__(self, processor: InputProcessor, options: Options) -> None:
        """Adapters are read here, once, so a request can only pick among them."""
        if processor.tokenizer is None:
            raise JblendError("a server answers in text, and this model has no tokenizer.json")
        self.tokenizer, self._options, context = processor.tokenizer, options, processor.limits.context
        self.models = {options.name: processor} | {
            name: processor.with_adapter(each) for name, each in options.adapters.items()
        }
        self.longest_prompt = min(options.max_prompt_tokens or context, context)
        self._longest_answer = options.max_answer_tokens or context

    def model(self, name: str | None) -> InputProcessor:
        if (found := self.models.get(self._options.name if name is None else name)) is None:
            message = f"there is no model {name!r:.200}; this server has {', '.join(self.models)}"
            raise Refusal(404, message, "model_not_found", "model")
        return found

    def chat(self, body: ChatBody) -> list[Request]:
        processor, (*earlier, last) = self.model(body.model), body.messages
        if last.role != "user":
            raise JblendError("the last message must be the user's; to open the answer, use answer_start")
        if body.top_logprobs and not body.logprobs:
            raise JblendError("top_logprobs needs logprobs to be true")
        *inline, question = self._parts(_content(last))
        role = lambda message: "system" if message.role == "developer" else message.role
        history = [{"role": role(each), "content": self._unmarked(_content(each))} for each in earlier]
        with self._documents(processor, body, len(inline)) as given:
            documents, start = [*given, *inline], self._unmarked(body.answer_start)
            self._check_size(question, start, *documents, *(each["content"] for each in history))
            prompt = Prompt(
                history=history, documents=documents, question=question, answer_start=start, cache_salt=body.cache_salt
            )
            most, top = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
            return _within_logprobs([self._request(processor, processor.tokenize(prompt), body, most, top)], top)

    def completions(self, body: CompletionBody) -> list[Request]:
        processor, requests = self.model(body.model), []
        most = min(COMPLETION_TOKENS, self._longest_answer) if body.max_tokens is None else max(body.max_tokens, 1)
        scores = body.echo and body.logprobs is not None
        inline = max(len(self._parts(each)) - 2 if isinstance(each, str) else 0 for each in body.prompts)
        with self._documents(processor, body, max(inline, 0)) as documents:
            self._check_size(*documents)
            chunks = list(map(self.tokenizer.chunk, documents))
            for index, given in enumerate(body.prompts):
                with errors.prefixed(f"prompt {index}") if len(body.prompts) > 1 else nullcontext():
                    prompt = self._raw(given, chunks, body.cache_salt)
                    if scores and any(prompt.chunks) and not isinstance(self._selector(body), FullPrefill):
                        raise JblendError('a blend has no log-probabilities of its prompt; use "selector": "full"')
                    requests.append(self._request(processor, prompt, body, most, body.logprobs, scores))
            return _within_logprobs(requests, body.logprobs)

    def documents(self, body: DocumentsBody) -> list[Request]:
        processor = self.model(body.model)
        if isinstance(selector := self._selector(body), FullPrefill):
            raise JblendError("full prefill caches no documents; name the selector that will blend them")
        with self._documents(processor, body, 0) as documents:
            requests = processor.document_requests(documents, selector, body.cache_salt)
            for each in requests:
                self._check_length("a document", each.prompt)
            return requests

    def _raw(self, given: str | Sequence[int], chunks: list[TokenIds], salt: str) -> TokenPrompt:
        """The prompt stands in for the chat template, so it may spell control tokens. Its documents stay text."""
        tokenizer = self.tokenizer
        if not isinstance(given, str):
            opens = len(tokenizer.bos) if tuple(given[: len(tokenizer.bos)]) == tokenizer.bos else 0
            return Prompt.from_ids(given[:opens], chunks, given[opens:], cache_salt=salt)
        self._check_size(errors.require_text("the prompt", given))
        *firsts, last = self._parts(given)
        lead, chunks = "".join(firsts[:1]), chunks + list(map(tokenizer.chunk, firsts[1:]))
        if not any(chunks):
            return Prompt.from_ids((), (), tokenizer.raw(lead + last, opens=True), cache_salt=salt)
        prefix, question = tokenizer.raw(lead, opens=True), tokenizer.raw(last, opens=False)
        return Prompt.from_ids(prefix, chunks, question, cache_salt=salt)

    def _request(
        self,
        processor: InputProcessor,
        prompt: TokenPrompt,
        body: Generation,
        most: int | None,
        top: int | None,
        scores: bool = False,
    ) -> Request:
        """Without `most`, the answer may be as long as the pool and the reply have room for."""
        self._check_length("the prompt", prompt)
        size, limits, lengths = len(prompt.ids), processor.limits, range(1, self._longest_answer + 1)
        if most is None:
            pages = lambda length: limits.peak_pages(size, size + length - 1, body.n)
            listed = len(lengths) if top is None else MOST_LOGPROBS // (body.n * (top + 1))
            most = max(min(bisect_right(lengths, limits.pages, key=pages), listed), 1)
        if most not in lengths:
            raise Refusal(400, f"max_tokens is over this server's limit of {len(lengths):,}", param="max_tokens")
        same = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
        sampling = Sampling(
            most,
            top_k=body.top_k if body.top_k > 0 else None,
            seed=None if body.seed is None else body.seed % 2**64,
            stop=list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ())),
            top_logprobs=top or 0,
            prompt_logprobs=scores,
            **body.model_dump(include=same | {"ignore_eos", "n"}),
        )
        return processor.make_request(prompt, sampling, self._selector(body))

    def _selector(self, body: DocumentsBody) -> Selector:
        return selector_by_name(
            body.selector or self._options.selector, self._options.ratio if body.ratio is None else body.ratio
        )

    @contextmanager
    def _documents(self, processor: InputProcessor, body: DocumentsBody, inline: int) -> Iterator[list[str]]:
        """Their texts. An id gives one for each of its chunks, and the store hears of it if the block ends well."""
        if (count := len(body.documents) + inline) > (most := self._options.max_documents):
            message = f"there are {count:,} documents, over this server's limit of {most:,}"
            raise Refusal(400, message, param="documents")
        texts, indexed = list[str](), []
        for index, each in enumerate(body.documents):
            with errors.prefixed(f"document {index}"):
                if isinstance(each, str) or each.text is not None:
                    text = each if isinstance(each, str) else titled(each.title or "", each.text or "")
                    texts.append(self._unmarked(errors.require_text("it", text)))
                else:
                    indexed.append(_indexed(processor, each))
                    texts += indexed[-1].chunks
        yield texts
        for found in indexed:
            processor.link_indexed(found, body.cache_salt)

    def _check_size(self, *texts: str) -> None:
        """Before tokenizing, which takes a second for every few megabytes."""
        if (size := sum(map(len, texts))) > self.longest_prompt * self.tokenizer.longest_token:
            message = f"the prompt has {size:,} characters, far over the limit of {self.longest_prompt:,} tokens"
            raise Refusal(400, message, "context_length_exceeded")

    def _check_length(self, name: str, prompt: TokenPrompt) -> None:
        if (size := len(prompt.ids)) > self.longest_prompt:
            message = f"{name} has {size:,} tokens, over this server's limit of {self.longest_prompt:,}"
            raise Refusal(400, message, "context_length_exceeded")

    def _parts(self, text: str) -> list[str]:
        return text.split(self._options.separator) if self._options.separator else [text]

    def _unmarked(self, text: str) -> str:
        """Where a separator splits nothing, as in an earlier turn, a blank line takes its place."""
        *firsts, last = self._parts(text)
        return "".join(each.rstrip() + "\n\n" for each in firsts if each.strip()) + last


def _within_logprobs(requests: list[Request], top: int | None) -> list[Request]:
    tokens = lambda each: each.sampling.max_tokens + len(each.prompt.ids) * each.sampling.prompt_logprobs
    count = sum(tokens(each) * each.branches * (each.sampling.top_logprobs + 1) for each in requests)
    if top is not None and count > MOST_LOGPROBS:
        raise JblendError(
            f"the reply could hold {count:,} log-probabilities, over the limit of {MOST_LOGPROBS:,}; lower max_tokens, "
            "or ask for fewer"
        )
    return requests


def _content(message: Message) -> str:
    return message.content if isinstance(message.content, str) else "\n".join(each.text for each in message.content)


def _indexed(processor: InputProcessor, given: Document) -> Record:
    """The store's own errors name its path, so they go to the log alone."""
    if given.id is None or given.title is not None:
        raise JblendError("it must have a text, or only the id of an indexed document")
    name = errors.require_text("its id", str(given.id))
    try:
        return processor.find_indexed(name)
    except errors.UnknownDocument:
        raise JblendError(f"this server has no indexed document {name[:200]!r}") from None
    except JblendError as error:
        log.warning("%s", error)
        raise Refusal(503, f"the store could not look up the document {name[:200]!r}") from None
