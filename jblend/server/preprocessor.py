"""Turn the body of an HTTP request into engine requests."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from threading import Event

from jblend import errors
from jblend.engine import IndexedChunks, InputProcessor
from jblend.errors import JblendError
from jblend.messages.request import Request, Sampling
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import selector_by_name
from jblend.server.api_error import CLIENT_CLOSED_REQUEST, APIError
from jblend.server.generation_config import GenerationConfig
from jblend.server.options import ServerOptions
from jblend.server.protocol import ChatBody, CompletionBody, Document, DocumentsBody, GenerationBody, Message
from jblend.text.document import titled
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt

log = logging.getLogger(__name__)
DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI's
MAX_LOGPROBS = 2**20  # in one response. Each takes a few hundred bytes while it is written.
# A body and `Sampling` have these under the same names, with the same meanings.
SAMPLING_FIELDS = {
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos", "n",
    "stop_token_ids",
}  # fmt: skip


class Preprocessor:
    """Tokenizes requests, and checks them against the server's limits. It is safe to use while the engine steps.

    Its methods run in threads, which cannot be cancelled. So they look at `abandoned`, which says that nobody waits.
    """

    def __init__(
        self, processor: InputProcessor, options: ServerOptions, generation_config: GenerationConfig | None = None
    ) -> None:
        if processor.tokenizer is None:
            raise JblendError("a server answers in text, and this model has no tokenizer.json")
        self.tokenizer = processor.tokenizer
        # Adapters are read here, once, so a request can only pick among them.
        adapters = {name: processor.with_adapter(path) for name, path in options.adapters.items()}
        self.processors_by_model = {options.name: processor} | adapters
        self._options = options
        context = processor.limits.context
        self._max_prompt_tokens = min(options.max_prompt_tokens or context, context)
        self._max_answer_tokens = options.max_answer_tokens or context
        self._generation_config = generation_config or GenerationConfig()

    def processor_for(self, model: str | None) -> InputProcessor:
        """Return the input processor of the base model or of an adapter, by the name that requests give it."""
        processor = self.processors_by_model.get(self._options.name if model is None else model)
        if processor is None:
            message = f"there is no model {model!r:.200}; this server has {', '.join(self.processors_by_model)}"
            raise APIError(404, message, code="model_not_found", param="model")
        return processor

    def chat_requests(self, body: ChatBody, abandoned: Event) -> list[Request]:
        """Make the one request of a chat. Separators in the last message mark off documents before its question."""
        processor = self.processor_for(body.model)
        *earlier_messages, last_message = body.messages
        if last_message.role != "user":
            raise JblendError("the last message must be the user's; to open the answer, use answer_start")
        if body.top_logprobs and not body.logprobs:
            raise JblendError("top_logprobs needs logprobs to be true")
        *inline_documents, question = self._split_at_separators(_message_text(last_message))
        history = []
        for message in earlier_messages:
            role = "system" if message.role == "developer" else message.role
            history.append({"role": role, "content": self._replace_separators(_message_text(message))})
        answer_start = self._replace_separators(body.answer_start)
        salt = body.cache_salt

        with self._document_texts(processor, body, len(inline_documents), abandoned) as listed_documents:
            documents = [*listed_documents, *inline_documents]
            self._check_characters(question, answer_start, *documents, *(turn["content"] for turn in history))
            prompt = Prompt(
                history=history, documents=documents, question=question, answer_start=answer_start, cache_salt=salt
            )
            max_tokens = body.max_completion_tokens or body.max_tokens
            top_logprobs = body.top_logprobs if body.logprobs else None
            request = self._make_request(processor, processor.tokenize(prompt), body, max_tokens, top_logprobs)
            if body.logprobs:
                _check_logprob_count([request])
            return [request]

    def completion_requests(self, body: CompletionBody, abandoned: Event) -> list[Request]:
        """Make a request for each prompt of a completion. Each gets all of `body.documents`."""
        processor = self.processor_for(body.model)
        default_tokens = min(
            self._generation_config.max_new_tokens or DEFAULT_COMPLETION_TOKENS, self._max_answer_tokens
        )
        max_tokens = default_tokens if body.max_tokens is None else max(body.max_tokens, 1)  # the engine takes no 0
        scores_prompt = body.echo and body.logprobs is not None
        # The first and the last part of a text prompt are no documents.
        inline_counts = [len(self._split_at_separators(text)[1:-1]) for text in body.prompts if isinstance(text, str)]

        with self._document_texts(processor, body, max(inline_counts, default=0), abandoned) as documents:
            self._check_characters(*documents)
            chunks = [self.tokenizer.chunk(document) for document in documents]
            requests = []
            for index, text_or_ids in enumerate(body.prompts):
                with errors.prefixed(f"prompt {index}") if len(body.prompts) > 1 else nullcontext():
                    prompt = self._tokenize_completion(text_or_ids, chunks, body.cache_salt)
                    if scores_prompt and any(prompt.chunks) and not isinstance(self._selector(body), FullPrefill):
                        raise JblendError('a blend has no log-probabilities of its prompt; use "selector": "full"')
                    request = self._make_request(processor, prompt, body, max_tokens, body.logprobs, scores_prompt)
                requests.append(request)
            if body.logprobs is not None:
                _check_logprob_count(requests)
            return requests

    def document_requests(self, body: DocumentsBody, abandoned: Event) -> list[Request]:
        """Make a request for each chunk of the documents, which only encodes it into the chunk cache."""
        processor = self.processor_for(body.model)
        selector = self._selector(body)
        if isinstance(selector, FullPrefill):
            raise JblendError("full prefill caches no documents; name the selector that will blend them")
        with self._document_texts(processor, body, 0, abandoned) as documents:
            requests = processor.document_requests(documents, selector, body.cache_salt)
            for request in requests:
                self._check_tokens("a document", request.prompt)
            return requests

    def _tokenize_completion(self, prompt: str | Sequence[int], chunks: list[TokenIds], salt: str) -> TokenPrompt:
        """Put the documents' `chunks` into a completion's prompt: behind its BOS, or at its first separator.

        The prompt stands in for the chat template, so it may spell control tokens. In its documents they stay text.
        """
        tokenizer = self.tokenizer
        if not isinstance(prompt, str):
            bos_length = len(tokenizer.bos) if tuple(prompt[: len(tokenizer.bos)]) == tokenizer.bos else 0
            return Prompt.from_ids(prompt[:bos_length], chunks, prompt[bos_length:], cache_salt=salt)
        self._check_characters(errors.require_text("the prompt", prompt))
        *earlier_parts, question = self._split_at_separators(prompt)
        prefix, *inline_documents = earlier_parts or [""]
        chunks = chunks + [tokenizer.chunk(document) for document in inline_documents]
        if not any(chunks):
            return Prompt.from_ids((), (), tokenizer.raw(prefix + question, opens=True), cache_salt=salt)
        prefix_ids = tokenizer.raw(prefix, opens=True)
        return Prompt.from_ids(prefix_ids, chunks, tokenizer.raw(question, opens=False), cache_salt=salt)

    def _make_request(
        self,
        processor: InputProcessor,
        prompt: TokenPrompt,
        body: GenerationBody,
        max_tokens: int | None,
        top_logprobs: int | None,
        prompt_logprobs: bool = False,
    ) -> Request:
        """Check the lengths, and add the body's sampling. `top_logprobs` is None if no log-probabilities are wanted."""
        self._check_tokens("the prompt", prompt)
        if max_tokens is None:
            max_tokens = self._default_max_tokens(processor, len(prompt.ids), body.n, top_logprobs)
        if max_tokens > self._max_answer_tokens:
            message = f"max_tokens is over this server's limit of {self._max_answer_tokens:,}"
            raise APIError(400, message, param="max_tokens")
        defaults = self._generation_config.sampling_defaults()
        body = body.model_copy(update={name: defaults[name] for name in defaults.keys() - body.model_fields_set})
        stop_strings = [body.stop] if isinstance(body.stop, str) else body.stop or []
        sampling = Sampling(
            max_tokens,
            top_k=body.top_k if body.top_k > 0 else None,
            seed=None if body.seed is None else body.seed % 2**64,  # OpenAI's seeds may be negative
            stop=[text for text in stop_strings if text],
            top_logprobs=top_logprobs or 0,
            prompt_logprobs=prompt_logprobs,
            **body.model_dump(include=SAMPLING_FIELDS),
        )
        return processor.make_request(prompt, sampling, self._selector(body))

    def _default_max_tokens(self, processor: InputProcessor, prompt_size: int, n: int, top_logprobs: int | None) -> int:
        """Return the greatest length at which `n` answers fit in the KV pool, and stay within `MAX_LOGPROBS`."""

        def pages_needed(answer_size: int) -> int:
            return processor.limits.peak_pages(prompt_size, prompt_size + answer_size - 1, n)

        max_tokens = bisect_right(range(1, self._max_answer_tokens + 1), processor.limits.pages, key=pages_needed)
        if top_logprobs is not None:
            max_tokens = min(max_tokens, MAX_LOGPROBS // (n * (top_logprobs + 1)))
        return max(min(max_tokens, self._generation_config.max_new_tokens or max_tokens), 1)

    def _selector(self, body: DocumentsBody) -> Selector:
        """Return the selector and ratio that the body asks for, or else the server's."""
        name = body.selector or self._options.selector
        allowed = self._options.allowed_selectors
        if name.lower() not in allowed:
            raise APIError(400, f"this server has no selector {name!r}, only {', '.join(allowed)}", param="selector")
        return selector_by_name(name, self._options.ratio if body.ratio is None else body.ratio)

    @contextmanager
    def _document_texts(
        self, processor: InputProcessor, body: DocumentsBody, inline_count: int, abandoned: Event
    ) -> Iterator[list[str]]:
        """Yield the texts of `body.documents`. An indexed document gives one for each of its chunks.

        Its text counts toward `max_body_bytes` as it is looked up, so an id buys no more work than sending that would.
        Its chunk keys are recorded after the block, so a refused request writes nothing to the store.
        The `inline_count` documents between separators count toward `max_documents` too.
        """
        count = len(body.documents) + inline_count
        if count > self._options.max_documents:
            message = f"there are {count:,} documents, over this server's limit of {self._options.max_documents:,}"
            raise APIError(400, message, param="documents")
        texts: list[str] = []
        indexed_documents = []
        indexed_characters = 0
        for index, document in enumerate(body.documents):
            if abandoned.is_set():
                raise APIError(CLIENT_CLOSED_REQUEST, "the client has left")
            with errors.prefixed(f"document {index}"):
                if isinstance(document, str) or document.text is not None:
                    text = document if isinstance(document, str) else titled(document.title or "", document.text or "")
                    texts.append(self._replace_separators(errors.require_text("it", text)))
                    continue
                indexed_documents.append(_find_indexed(processor, document))
            texts += indexed_documents[-1].texts
            indexed_characters += sum(map(len, indexed_documents[-1].texts))
            if indexed_characters > self._options.max_body_bytes:
                limit = f"this server's limit of {self._options.max_body_bytes:,} characters"
                message = f"the documents that are named by id are over {limit}; name passages, as ID#N"
                raise APIError(400, message, code="context_length_exceeded", param="documents")
        yield texts
        processor.link_indexed(indexed_documents, body.cache_salt)

    def _check_characters(self, *texts: str) -> None:
        """Refuse texts that cannot fit, before tokenizing, which takes a second for every few megabytes."""
        count = sum(map(len, texts))
        if count > self._max_prompt_tokens * self.tokenizer.longest_token:
            message = f"the prompt has {count:,} characters, far over the limit of {self._max_prompt_tokens:,} tokens"
            raise APIError(400, message, code="context_length_exceeded")

    def _check_tokens(self, what: str, prompt: TokenPrompt) -> None:
        if len(prompt.ids) > self._max_prompt_tokens:
            message = f"{what} has {len(prompt.ids):,} tokens, over this server's limit of {self._max_prompt_tokens:,}"
            raise APIError(400, message, code="context_length_exceeded")

    def _split_at_separators(self, text: str) -> list[str]:
        return text.split(self._options.separator) if self._options.separator else [text]

    def _replace_separators(self, text: str) -> str:
        """Put a blank line for each separator, where those mark off no documents, as in an earlier turn."""
        *earlier_parts, last_part = self._split_at_separators(text)
        return "".join(part.rstrip() + "\n\n" for part in earlier_parts if part.strip()) + last_part


def _check_logprob_count(requests: list[Request]) -> None:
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


def _message_text(message: Message) -> str:
    return message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)


def _find_indexed(processor: InputProcessor, document: Document) -> IndexedChunks:
    """Look up a document by id. The store's own errors name its path, so they go to the log and not to the client."""
    if document.id is None or document.title is not None:
        raise JblendError("it must have a text, or only the id of an indexed document")
    name = errors.require_text("its id", str(document.id))
    try:
        return processor.find_indexed(name)
    except errors.UnknownDocument:
        raise JblendError(f"this server has no indexed document {name[:200]!r}") from None
    except JblendError as error:
        log.warning("%s", error)
        raise APIError(503, f"the store could not look up the document {name[:200]!r}") from None
