"""Turn a caller's prompt into token ids, with its indexed documents looked up in the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from jblend import errors
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.engine import request_checks
from jblend.errors import JblendError
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt
from jblend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jblend.store.documents import Document
    from jblend.store.tiers import Tiers


@dataclass(frozen=True)
class PromptTokenizer:
    """The half of `InputProcessor` that is the same for every method and adapter."""

    config: ModelConfig
    limits: Limits
    tokenizer: Tokenizer | None
    tiers: "Tiers | None" = field(default=None, kw_only=True)

    def _lay_out(self, prompt: Prompt | TokenPrompt) -> tuple[TokenPrompt, list["Document"]]:
        """Return a prompt's tokens, and the records of the indexed documents that it names."""
        if isinstance(prompt, TokenPrompt):
            return prompt, []
        if not isinstance(prompt, Prompt):
            raise errors.invalid_value("the prompt", "a Prompt, such as Prompt(question=...)", prompt)
        texts = [prompt.system or "", prompt.question, prompt.answer_start]
        characters = sum(map(len, texts)) + sum(len(turn["content"]) for turn in prompt.history)
        documents: list[str] = []
        indexed = []
        for document in prompt.documents:
            if not isinstance(document, str):
                indexed.append(self.find_indexed(document["id"]))
            chunks = [document] if isinstance(document, str) else indexed[-1].chunks
            characters += sum(len(text.rstrip()) for text in chunks)
            self._tokenizer_for(characters)  # so that a prompt is refused before its other ids are looked up
            documents += chunks
        return self._tokenizer_for(characters).lay_out(replace(prompt, documents=documents)), indexed

    def tokenize_document(self, document: str) -> TokenIds:
        """Return the ids that a document has as a chunk of any prompt."""
        return self._tokenizer_for(len(document.rstrip())).chunk(document)

    def detokenize(self, ids: Sequence[int]) -> str:
        checked = errors.require_token_ids("the list", ids)
        errors.require_in_vocabulary("the list", checked, self.config.vocabulary)
        return self._tokenizer_for().decode(checked)

    def find_indexed(self, name: str) -> "Document":
        """Look up an indexed document in the store. If `name` is that of one chunk, the record has only that one."""
        records = self.tiers.documents if self.tiers else None
        if self.tiers is None or records is None:
            raise errors.UnknownDocument(f"the document {name[:200]!r} is named by id, and the engine has no `store`")
        document, named_chunks = self.tiers.by_deadline(lambda: records.resolve(name))
        return replace(document, chunks=document.chunks[named_chunks])

    def _tokenizer_for(self, characters: int = 0) -> Tokenizer:
        """Return the tokenizer, unless so much text cannot fit: tokenizing takes a second for every few megabytes."""
        if self.tokenizer is None:
            raise JblendError("this model has no tokenizer.json, so it takes only Prompt.from_ids")
        if characters > self.limits.context * self.tokenizer.longest_token:
            limit = request_checks.describe_context(self.config, self.limits)
            raise JblendError(f"the prompt has {characters:,} characters, far over {limit} tokens")
        return self.tokenizer
