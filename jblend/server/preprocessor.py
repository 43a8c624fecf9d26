"""Turn the body of an HTTP request into engine requests."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from threading import Event
from typing import Any

from jblend import errors
from jblend.engine import InputProcessor
from jblend.errors import JblendError
from jblend.messages.request import Request, Sampling
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import selector_by_name
from jblend.server.api_error import APIError
from jblend.server.chat import ChatReader
from jblend.server.completion import CompletionReader
from jblend.server.generation_config import GenerationConfig
from jblend.server.options import ServerOptions
from jblend.server.protocol import ChatBody, CompletionBody, DocumentsBody
from jblend.server.request_documents import RequestDocuments
from jblend.server.sampling import SamplingReader, check_logprob_count
from jblend.server.separator import Separator
from jblend.text.prompt import TokenPrompt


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
        context = processor.limits.context
        self.max_prompt_tokens = min(options.max_prompt_tokens or context, context)
        self._options = options
        self._separator = Separator(options.separator)
        self._detects_documents = processor.detects_documents
        generation_config = generation_config or GenerationConfig()
        self._sampling = SamplingReader(processor.limits, options.max_answer_tokens, generation_config)

    def processor_for(self, model: str | None) -> InputProcessor:
        """Return the input processor of the base model or of an adapter, by the name that requests give it."""
        processor = self.processors_by_model.get(self._options.name if model is None else model)
        if processor is None:
            message = f"there is no model {model!r:.200}; this server has {', '.join(self.processors_by_model)}"
            raise APIError(404, message, code="model_not_found", param="model")
        return processor

    def selector_for(self, body: DocumentsBody) -> Selector:
        """Return the selector and ratio that the body asks for, or else the server's."""
        name = body.selector or self._options.selector
        allowed = self._options.allowed_selectors
        if name.lower() not in allowed:
            raise APIError(400, f"this server has no selector {name!r}, only {', '.join(allowed)}", param="selector")
        return selector_by_name(name, self._options.ratio if body.ratio is None else body.ratio)

    def documents_of(self, body: DocumentsBody, abandoned: Event) -> RequestDocuments:
        return RequestDocuments(self.processor_for(body.model), self._options, body.cache_salt, abandoned)

    def chat_requests(self, body: ChatBody, abandoned: Event) -> list[Request]:
        """Make the one request of a chat."""
        documents = self.documents_of(body, abandoned)
        selector = self.selector_for(body)
        chat = ChatReader(documents, self._separator, self._detects_documents).prompt(body)
        texts = [part.get("text", "") for message in chat.messages for part in message["content"]]
        self._check_characters([*texts, chat.answer_start])
        prompt = documents.lay_out(chat, detect=not isinstance(selector, FullPrefill))
        self.check_tokens("the prompt", len(prompt.ids))
        sampling = self._sampling.for_chat(body, len(prompt.ids))
        request = self._make_request(body, prompt, sampling, selector, chat.tools)
        if body.logprobs:
            check_logprob_count([request])
        documents.record_keys()
        return [request]

    def completion_requests(self, body: CompletionBody, abandoned: Event) -> list[Request]:
        """Make a request for each prompt of a completion. Each gets all of `body.documents`."""
        documents = self.documents_of(body, abandoned)
        selector = self.selector_for(body)
        blends = not isinstance(selector, FullPrefill)
        sampling = self._sampling.for_completion(body)
        reader = CompletionReader(self.tokenizer, documents, self._separator, self._detects_documents)
        listed = documents.add_listed(body.documents)
        reader.count_marked(body.prompts)
        self._check_characters(document.get("text", "") for document in listed)
        sources = documents.sources(listed)

        requests = []
        for index, given in enumerate(body.prompts):
            with errors.prefixed(f"prompt {index}") if len(body.prompts) > 1 else nullcontext():
                if isinstance(given, str):
                    self._check_characters([errors.require_text("the prompt", given)])
                prompt = reader.prompt(given, sources, body.cache_salt, detect=blends and not sampling.prompt_logprobs)
                if sampling.prompt_logprobs and prompt.chunks and blends:
                    raise JblendError('a blend has no log-probabilities of its prompt; use "selector": "full"')
                self.check_tokens("the prompt", len(prompt.ids))
                requests.append(self._make_request(body, prompt, sampling, selector))
        if body.logprobs is not None:
            check_logprob_count(requests)
        documents.record_keys()
        return requests

    def check_tokens(self, what: str, count: int) -> None:
        if count > self.max_prompt_tokens:
            message = f"{what} has {count:,} tokens, over this server's limit of {self.max_prompt_tokens:,}"
            raise APIError(400, message, code="context_length_exceeded")

    def _make_request(
        self, body: DocumentsBody, prompt: TokenPrompt, sampling: Sampling, selector: Selector, tools: Any = None
    ) -> Request:
        """Make the request for a prompt that is laid out, without looking anything up a second time."""
        processor = self.processor_for(body.model)
        if self._detects_documents and not prompt.chunks:
            processor = replace(processor, detects_documents=False)
        sources = prompt.chunk_sources  # a prompt that spells these out counts as searched
        if not self._options.document_writes:
            sources = tuple(source._replace(is_stored=False) for source in sources)
        return processor.make_request(replace(prompt, sources=sources), sampling, selector, tools=tools)

    def _check_characters(self, texts: Iterable[str]) -> None:
        """Refuse texts that cannot fit, before tokenizing, which takes a second for every few megabytes."""
        count = sum(map(len, texts))
        if count > self.max_prompt_tokens * self.tokenizer.longest_token:
            message = f"the prompt has {count:,} characters, far over the limit of {self.max_prompt_tokens:,} tokens"
            raise APIError(400, message, code="context_length_exceeded")
