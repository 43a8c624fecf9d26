"""Turn what a caller gave into a `Request`, refusing here whatever could never run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random as Dice
from random import SystemRandom
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host.hashing import tagged_hash
from jblend.messages.request import DRIFT_LAYER, Adapter, Chunk, Request, Sampling
from jblend.profiles import Learned, Profile
from jblend.selectors import FullPrefill, Random, Selector
from jblend.selectors.features import features
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.store.keys import DIGEST_OPENING, chunk_key, digest_key, digest_size
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt, checked_document
from jblend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jblend.engine.adapters import Adapters
    from jblend.store.documents import Document
    from jblend.store.tiers import Tiers

LARGEST_OUTPUTS = 8 * 2**30


@dataclass(frozen=True)
class InputProcessor:
    config: ModelConfig
    limits: Limits
    tokenizer: Tokenizer | None
    model_key: bytes
    preamble: TokenIds
    instruction: TokenIds
    profile: Profile
    tiers: "Tiers | None" = None
    adapters: "Adapters | None" = None
    seeds: Dice = field(default_factory=SystemRandom)  # for requests that have none
    adapter: Adapter | None = None
    studies: bool = False  # its requests are `inspected`

    def with_adapter(self, name: str | os.PathLike[str] | None) -> "Intake":
        """With an adapter it is another model: it has other keys, and what the profile learned does not hold."""
        if name is None:
            return self
        if self.adapters is None:
            raise JblendError("this engine has no slots for adapters; make it with max_adapters=1 or more")
        adapter = self.adapters.get(name)
        key = tagged_hash(model=self.model_key, adapter=adapter.key)
        return replace(self.unlearned(), model_key=key, adapter=adapter)

    def unlearned(self) -> "Intake":
        return replace(self, profile=replace(self.profile, learned=None))

    def tokenize(self, prompt: Prompt | TokenPrompt) -> TokenPrompt:
        if isinstance(prompt, TokenPrompt):
            return prompt
        if not isinstance(prompt, Prompt):
            raise errors.invalid_value("the prompt", "a Prompt, such as Prompt(question=...)", prompt)
        documents = [text for each in prompt.documents for text in self.texts(each, prompt.cache_salt)]
        texts = (prompt.system or "", prompt.question, prompt.answer_start, *map(str.rstrip, documents))
        tokenizer = self._tokenizer_for(*texts, *(turn["content"] for turn in prompt.history))
        return tokenizer.lay_out(replace(prompt, documents=documents))

    def texts(self, document: str | Mapping[str, str], salt: str) -> Sequence[str]:
        """An indexed document stands for all its chunks."""
        if isinstance(document, str):
            return [document]
        self.link(found := self.indexed(document["id"]), salt)
        return found.chunks

    def indexed(self, name: str) -> "Document":
        """Its record, with only the chunks that are named."""
        if self.tiers is None or (records := self.tiers.documents) is None:
            raise errors.UnknownDocument(f"the document {name[:200]!r} is named by id, and the engine has no `store`")
        found, part = self.tiers.by_deadline(lambda: records.resolve(name))
        return replace(found, chunks=found.chunks[part])

    def link(self, found: "Document", salt: str) -> None:
        """The record learns the keys that its chunks have here, so that removal finds them."""
        assert self.tiers is not None and self.tiers.documents is not None
        records = self.tiers.documents
        self._tokenizer_for(*found.chunks)
        if keys := {self.key(self.chunk(text), salt) for text in found.chunks} - found.keys:
            self.tiers.later(lambda: records.link(found.id, keys))

    def key(self, ids: TokenIds, salt: str) -> bytes:
        return chunk_key(self.model_key, self.preamble[: self.config.context - len(ids)], ids, salt)

    def chunk(self, document: str) -> TokenIds:
        return self._tokenizer_for(document.rstrip()).chunk(document)

    def detokenize(self, ids: Sequence[int]) -> str:
        ids = errors.require_in_vocabulary(
            "the list", errors.require_token_ids("the list", ids), self.config.vocabulary
        )
        return self._tokenizer_for().decode(ids)

    def request(
        self,
        prompt: Prompt | TokenPrompt,
        sampling: Sampling | None,
        selector: Selector | None,
        forced: tuple[TokenIds | None, ...] = (),
    ) -> Request:
        prompt, sampling = self.tokenize(prompt), Sampling() if sampling is None else sampling
        selector = self.selector(selector)
        if not isinstance(sampling, Sampling):
            raise errors.invalid_value("sampling", "a Sampling", sampling)
        if sampling.stop and self.tokenizer is None:
            raise JblendError("stop strings need text, and this model has no tokenizer.json")
        if not prompt.ids:
            raise JblendError("the prompt has no tokens")
        errors.require_in_vocabulary("the prompt", prompt.ids, self.config.vocabulary)
        lengths = [
            len(errors.require_in_vocabulary("the continuation", ids or (), self.config.vocabulary)) for ids in forced
        ]
        longest = max(lengths, default=0)
        room = self.limits.context + 1 - len(prompt.ids)
        if room < max(longest, 1):
            what = f"{len(prompt.ids):,} tokens" + (f" and {longest:,} to score" if longest else "")
            raise JblendError(f"the prompt has {what}, over {self._context}; shorten it")
        seed = self.seeds.getrandbits(64) if sampling.seed is None else sampling.seed
        sampling = replace(sampling, seed=seed, max_tokens=min(sampling.max_tokens, room))
        selector._check(prompt)
        layers, chunks = self.layers(selector), self._chunks(prompt, selector)
        learned = self.learned(selector) if chunks else None
        known = self.features(prompt) if learned else None
        request = Request(
            prompt, sampling, selector, layers, chunks, self.drifts(selector), learned, known,
            continuations=forced, adapter=self.adapter, inspected=self.studies,
        )  # fmt: skip
        self._check_outputs(request)
        if (pages := request.peak_pages(self.limits)) > self.limits.pages:
            answers = "an answer" if request.branches == 1 else f"{request.branches} answers"
            raise JblendError(
                f"a prompt of {len(prompt.ids):,} tokens and {answers} of up to {max(sampling.max_tokens, longest):,} "
                f"need {pages:,} pages, and the pool has {self.limits.pages:,}; shorten them or raise the `pages` "
                "setting"
            )
        return request

    def documents(self, documents: Sequence[Any], selector: Selector | None, salt: str) -> list[Request]:
        """A request for each document that only fills the cache."""
        requests, salt, selector = [], errors.require_text("cache_salt", salt), self.selector(selector)
        if not self.ranks_tokens(selector) and not isinstance(selector, FullPrefill):
            selector = Random(0)  # one that asks for no digests
        for index, document in enumerate(errors.require_list("documents", documents, "strings or lists of token ids")):
            with errors.prefixed(f"document {index}"):
                chunks = [document]
                if isinstance(document, str | Mapping):
                    chunks = list(map(self.chunk, self.texts(checked_document("it", document), salt)))
                for ids in chunks:
                    prompt = Prompt.from_ids((), [ids], (), cache_salt=salt)
                    if prompt.ids and (request := self.request(prompt, Sampling(1), selector)).chunks:
                        requests.append(replace(request, encode_only=True))
        return requests

    def selector(self, selector: Any) -> Selector:
        if selector is None:
            return DEFAULT_SELECTOR
        if not isinstance(selector, Selector):
            raise errors.invalid_value("the selector", "a Selector, such as selectors.QCFuse(0.15)", selector)
        errors.require_finite("ratio", selector.ratio)  # a subclass may have replaced __post_init__
        return selector

    def layers(self, selector: Selector) -> tuple[int, ...]:
        learned = self.learned(selector)
        return selector.needs()._layers(learned.layers if learned else self.profile.critical_layers, self.config.layers)

    def learned(self, selector: Selector) -> Learned | None:
        return self.profile.learned if selector.needs().calibrated else None

    def features(self, prompt: TokenPrompt) -> Float[np.ndarray, "chunk_tokens features"]:
        decode, first = self._tokenizer_for().decode, len(prompt.prefix)
        starts = (start for start, _ in prompt.chunk_spans)
        continues = [at > first and not decode(prompt.ids[at - 1 : at]).endswith("\n") for at in starts]
        return features(prompt, continues, self.config.vocabulary)

    def ranks_tokens(self, selector: Selector) -> bool:
        """Whether the selector needs the digest pass."""
        return selector.ratio > 0 and bool(self.layers(selector)) and 0 < selector.needs().digest < 1

    def drifts(self, selector: Selector) -> bool:
        if selector.needs().drift and self.config.layers <= DRIFT_LAYER:
            raise JblendError(f"drift is measured at layer {DRIFT_LAYER}, which this model does not have")
        return selector.ratio > 0 and selector.needs().drift

    def _check_outputs(self, request: Request) -> None:
        sampling, config = request.sampling, self.config
        if request.branches > self.limits.max_sequences:
            raise JblendError(
                f"{request.branches:,} samples or beams run at once, and max_sequences is {self.limits.max_sequences}"
            )
        if sampling.prompt_logprobs and request.chunks:
            raise JblendError(
                "a blend does not compute the positions that it reuses, so they have no log-probabilities; for "
                "prompt_logprobs use selectors.FullPrefill()"
            )
        for layer in sampling.hidden_layers:
            errors.require_int("a hidden layer", layer, most=config.layers - 1)
        numbers = sampling.logits * config.vocabulary + len(sampling.hidden_layers) * config.hidden
        if (size := 4 * numbers * sampling.max_tokens * request.branches) > LARGEST_OUTPUTS:
            raise JblendError(
                f"its logits and hidden states could take {size / 2**30:,.1f} GiB, over the limit of "
                f"{LARGEST_OUTPUTS // 2**30}; lower max_tokens"
            )

    def _chunks(self, prompt: TokenPrompt, selector: Selector) -> tuple[Chunk, ...]:
        if isinstance(selector, FullPrefill):
            return ()
        share, ranks, chunks = selector.needs().digest, self.ranks_tokens(selector), []
        for ids, (start, _) in zip(prompt.chunks, prompt.chunk_spans, strict=True):
            if ids:
                behind = min(len(self.preamble), self.config.context - len(ids))
                key, digest, ranking = self.key(ids, prompt.cache_salt), digest_size(len(ids), share), None
                if ranks and len(ids) > DIGEST_OPENING:
                    ranking = digest_key(self.model_key, self.instruction, ids, prompt.cache_salt)
                chunks.append(Chunk(start, ids, key, self.preamble, behind, digest, ranking, self.adapter))
        return tuple(chunks)

    def _tokenizer_for(self, *texts: str) -> Tokenizer:
        """Refuses at once what cannot fit, since tokenizing takes a second for every few megabytes."""
        if self.tokenizer is None:
            raise JblendError("this model has no tokenizer.json, so it takes only Prompt.from_ids")
        if (size := sum(map(len, texts))) > self.limits.context * self.tokenizer.longest_token:
            raise JblendError(f"the prompt has {size:,} characters, far over {self._context} tokens")
        return self.tokenizer

    @property
    def _context(self) -> str:
        """The limit on a sequence's length, for a message."""
        name = "the model's context" if self.limits.context == self.config.context else "the max_model_len"
        return f"{name} of {self.limits.context:,}"
