"""Turn what a caller gave into a `Request`, and refuse here whatever could never run."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from random import Random, SystemRandom
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.engine import hooked, request_checks
from jblend.engine.answer_forms import AnswerForms
from jblend.engine.chunk_keys import ChunkKeys
from jblend.engine.rounds import with_rounds
from jblend.errors import JblendError
from jblend.hooks import AnyMethod, Encoder, Method
from jblend.hooks.encoder import PROMPTS_PREFIX, preamble_of
from jblend.hooks.method import NO_RECOMPUTE, as_method
from jblend.host.hashing import tagged_hash
from jblend.messages.plan import StepOptions, Warmup
from jblend.messages.request import DRIFT_LAYER, Adapter, Chunk, Edit, Request, Sampling
from jblend.profiles import Learned, Profile
from jblend.profiles.correction import Correction, prompt_features
from jblend.selectors import FullPrefill, Selector
from jblend.selectors.named import BUILT_IN_SELECTORS
from jblend.store.keys import DIGEST_OPENING, digest_key, digest_size
from jblend.text.answer_options import tool_schemas
from jblend.text.preamble import preamble_ids
from jblend.text.prompt import AnyPrompt, Source, TokenIds, TokenPrompt

if TYPE_CHECKING:
    from jblend.engine.adapters import Adapters

NO_PROFILE = (
    "this model and preamble have no learned profile, so the default selector goes by attention alone; "
    "`jblend calibrate` learns one"
)


@dataclass(frozen=True, kw_only=True)
class InputProcessor(ChunkKeys):
    """Tokenizes prompts, gives their chunks keys, and checks that requests can run.

    It never touches the scheduler, so other threads may use it while the engine steps.
    The `with_` methods return a variant, whose requests can share a batch with any other's.
    """

    instruction: TokenIds  # the digest pass puts these after a chunk
    adapters: "Adapters | None" = None  # reads adapters by name
    seed_source: Random = field(default_factory=SystemRandom)  # for requests that have no seed
    adapter: Adapter | None = None
    answer_forms: AnswerForms = field(default_factory=partial(AnswerForms, None, 0, frozenset()))
    hook_checks: hooked.HookChecks | None = None
    weights_hash: bytes = b""
    encoder: Encoder | None = None  # one with an `encode` of its own
    named_preambles: dict[str | None, TokenIds] = field(default_factory=dict)  # all variants share it

    def with_adapter(self, name: str | os.PathLike[str] | None) -> "InputProcessor":
        """Return the variant for a LoRA adapter. Its chunks have other keys, and it uses nothing that was learned."""
        if name is None:
            return self
        if self.adapters is None:
            raise JblendError("this engine has no slots for adapters; make it with max_adapters=1 or more")
        adapter = self.adapters.get(name)
        key = tagged_hash(model=self.model_key, adapter=adapter.key)
        return replace(self._without_learned(), model_key=key, adapter=adapter)

    def with_preamble(self, preamble: str | Sequence[int] | None) -> "InputProcessor":
        """Return the variant whose chunks are encoded behind another preamble."""
        if preamble is None or isinstance(preamble, str):
            if preamble not in self.named_preambles:
                self.named_preambles[preamble] = preamble_ids(preamble, self.tokenizer)
            preamble = self.named_preambles[preamble]
        ids = errors.require_in_vocabulary("the preamble", tuple(preamble), self.config.vocabulary)
        ids = ids[: self.config.context - 1]
        room = self.limits.slots_in(self.limits.scratch_pages) - self.limits.page_size
        if len(ids) > room:
            raise JblendError(f"the preamble has {len(ids):,} tokens, and this engine has room for {room:,}")
        return self if ids == self.preamble else replace(self, preamble=ids)

    def with_encoder(self, encoder: Encoder | None, prefix: TokenIds | None = None) -> "InputProcessor":
        """Return the variant for an encoder. `prefix` is that of the prompt, if there is one.

        It takes the place of the encoding adapter.
        An encoder with an `encode` of its own has other chunk keys, and uses nothing that was learned.
        """
        if encoder is None:
            return self
        with errors.running_users_code(f"the encoder {type(encoder).__name__}"):
            is_for_other_weights = encoder.trained_for() not in (None, self.weights_hash)
        if is_for_other_weights:
            raise JblendError(f"the encoder {type(encoder).__name__} was trained for another model's weights")
        preamble = preamble_of(encoder)
        if preamble == PROMPTS_PREFIX:
            if prefix is None:
                raise JblendError("this encoder goes by each prompt's prefix, so it cannot encode a document alone")
            preamble = prefix
        variant = self if preamble is None else self.with_preamble(preamble)
        variant = replace(variant, follows_links=False, profile=replace(self.profile, adapter=None))
        extra_tokens = hooked.extra_tokens_of(encoder)
        if not encoder._has_own_encode:
            return variant
        if self.adapter:
            raise JblendError(
                "an encoder with its own `encode` gets the model without adapters, so it takes no adapter"
            )
        encoder._refresh()
        key = tagged_hash(model=self.model_key, encoder=encoder._fingerprint)
        return replace(variant._without_learned(), model_key=key, encoder=encoder, extra_tokens=extra_tokens)

    def with_profile(self, profile: Profile) -> "InputProcessor":
        return replace(self, profile=profile)

    def make_request(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        selector: AnyMethod | None = None,
        continuations: tuple[TokenIds | None, ...] = (),
        tools: Sequence[Any] | None = None,
    ) -> Request:
        """Tokenize and check a prompt, and say what its selector will need.

        `continuations` are scored after the answer, over the same KV. None among them stands for the answer itself.
        `tools` are for a chat that is tokenized already; any other brings its own.
        """
        schemas = tool_schemas(getattr(prompt, "tools", tools) or ())  # too many are refused before they are tokenized
        created_at = time.time()
        method = as_method(selector)
        scores_prompt = isinstance(sampling, Sampling) and sampling.prompt_logprobs  # so every row must be computed
        prompt, indexed = self._lay_out(prompt, detect=not scores_prompt)
        variant = self.with_encoder(method.encoder, prompt.prefix)
        variant.link_indexed(indexed, prompt.cache_salt)
        if variant.extra_tokens[1] and any(prompt.chunks) and not prompt.question:
            raise JblendError(
                "the prompt would end in an encoder's extra token, which predicts nothing; add a question"
            )
        request = variant._request(prompt, sampling, method, continuations)
        self._link_text([request], prompt.cache_salt)
        return replace(self.answer_forms.apply(request, schemas), created_at=created_at)

    def _request(
        self, prompt: TokenPrompt, sampling: Sampling | None, method: Method, continuations: tuple[TokenIds | None, ...]
    ) -> Request:
        """Do the rest of `make_request`, in the variant for the method's encoder."""
        selector = method.selector
        if any(self.extra_tokens):
            hooked.refuse_passes_over_extra_tokens(selector)
        prompt = hooked.with_extra_tokens(self._with_usable_sources(prompt), self.extra_tokens)
        sampling = Sampling() if sampling is None else sampling
        if not isinstance(sampling, Sampling):
            raise errors.invalid_value("sampling", "a Sampling", sampling)
        if sampling.stop and self.tokenizer is None:
            raise JblendError("stop strings need text, and this model has no tokenizer.json")

        longest_answer = request_checks.room_after(prompt, continuations, self.config, self.limits)
        seed = self.seed_source.getrandbits(64) if sampling.seed is None else sampling.seed
        sampling = replace(sampling, seed=seed, max_tokens=min(sampling.max_tokens, longest_answer))

        selector._check(prompt)
        layers = self.probed_layers(selector)
        attention_exponent = hooked.attention_exponent_of(method)
        # The exponent applies to what is outside the digest, and so needs that empty.
        chunks = self._chunks(prompt, selector, digest_share=selector.needs().digest if attention_exponent == 1 else 0)
        learned = self._learned_for(selector) if chunks else None
        could_be_learned = chunks and not self.adapter and not self.encoder
        if could_be_learned and selector.needs().calibrated and 0 < selector.ratio < 1 and not learned:
            self._say_once(NO_PROFILE)
        edits = self._edits(method, prompt) if chunks else ()
        request = Request(
            prompt=prompt,
            sampling=sampling,
            selector=selector,
            probed_layers=layers,
            chunks=chunks,
            measures_drift=self.needs_drift(selector),
            edits=edits,
            head_weights=learned.heads if learned and learned.layers == layers else None,
            takes_max=selector.needs().reduce == "max",
            staleness=np.exp(edits[0].features @ learned.staleness) if learned else None,
            is_extra=hooked.extra_token_mask(prompt, self.extra_tokens) if chunks else None,
            model_layers=self.config.layers,
            attention_exponent=attention_exponent if chunks else 1.0,
            continuations=continuations,
            adapter=self.adapter,
        )
        request_checks.check_outputs(request, self.config, self.limits)
        request_checks.check_pages(request, self.limits)
        if self.encoder and self.hook_checks:
            for chunk in chunks:
                self.hook_checks.check_encoder(self.encoder, len(chunk.ids), chunk.preamble_length)
        return with_rounds(request)

    def scoring_request(self, prompt: AnyPrompt, ids: Sequence[int], selector: AnyMethod | None) -> Request:
        """Make a request that generates nothing, and scores the continuation `ids`."""
        continuation = errors.require_token_ids("the continuation", ids)
        request = self.make_request(prompt, Sampling(1), selector, (continuation,))
        return replace(request, generates=False)

    def document_requests(self, documents: Sequence[Any], selector: AnyMethod | None, salt: str) -> list[Request]:
        """Make a request for each chunk of these documents, which only fills the chunk cache."""
        created_at = time.time()
        salt = errors.require_text("cache_salt", salt)
        variant = self.with_encoder(as_method(selector).encoder)
        requests = []
        for index, document in enumerate(errors.require_list("documents", documents, "strings or lists of token ids")):
            with errors.prefixed(f"document {index}"):
                requests += self.source_requests(variant._sources_of(document, salt), selector, salt)
        self._link_text(requests, salt)
        return [replace(request, created_at=created_at) for request in requests]

    def source_requests(self, sources: Sequence[Source], selector: AnyMethod | None, salt: str) -> list[Request]:
        """Make a request for each of these whole chunks, which only fills the chunk cache."""
        created_at = time.time()
        given = as_method(selector)
        variant = self.with_encoder(given.encoder)
        needs_more_than_kv = variant._needs_digest(given.selector) or isinstance(given.selector, FullPrefill)
        method = Method(given.selector if needs_more_than_kv else NO_RECOMPUTE)
        prompts = (TokenPrompt((), (each.ids,), (), cache_salt=salt, sources=(each,)) for each in sources if each.ids)
        requests = [variant._request(prompt, Sampling(1), method, ()) for prompt in prompts]
        return [replace(request, encode_only=True, created_at=created_at) for request in requests if request.chunks]

    def warmup_for(self, given: Sequence[AnyMethod] | None, max_tokens: int | None) -> Warmup:
        """Say which executables requests with these selectors can need. None stands for all built-in ones."""
        listed = BUILT_IN_SELECTORS.values() if given is None else errors.require_list("selectors", given, "selectors")
        methods = [method for method in map(as_method, listed) if not isinstance(method.selector, FullPrefill)]
        blending = [method.selector for method in methods]
        tokens = self.limits.max_batched_tokens
        if max_tokens is not None:
            tokens = errors.require_int("max_tokens", max_tokens, 1)
        probes = set()
        edits = []
        encoders = []
        encoding_adapters = []
        sample = TokenPrompt(prefix=(), chunks=((0,),), question=(0,))
        for method in methods:
            variant = self.with_encoder(method.encoder, prefix=())
            if variant.encoder and self.hook_checks:
                self.hook_checks.check_encoder(variant.encoder, 1, len(variant.preamble))
                encoders.append((variant.encoder, variant.preamble))
            # A request with an adapter uses nothing that was learned, and so may probe other layers.
            for each in [variant, variant._without_learned()] if self.adapters else [variant]:
                encoding_adapters.append(each.encoding_adapter)
                probes.add((each.probed_layers(method.selector), method.selector.needs().reduce == "max"))
                edits.append(tuple(edit.of_rows(slice(0)) for edit in each._edits(method, sample)))
        return Warmup(
            tokens=tokens,
            blends=bool(blending),
            probes=sorted(probe for probe in probes if probe[0]),
            digests=any(map(self._needs_digest, blending)),
            drifts=any(map(self.needs_drift, blending)),
            edits=[each for each in edits if each],
            encoders=encoders,
            encoding_adapters=list(dict.fromkeys(encoding_adapters)),
            step_options=StepOptions(
                by_layer=any(selector._selects_for_itself for selector in blending),
                reweighs=any(hooked.attention_exponent_of(method) != 1 for method in methods),
            ),
        )

    def features(self, prompt: TokenPrompt) -> Float[np.ndarray, "chunk_tokens features"]:
        """Compute the features of each chunk token, which a profile's correction and staleness are weights on."""
        return prompt_features(prompt, self.detokenize, self.config.vocabulary)

    def probed_layers(self, selector: Selector) -> tuple[int, ...]:
        """Return the layers at which the selector wants the question's attention."""
        learned = self._learned_for(selector)
        critical_layers = learned.layers if learned else self.profile.critical_layers
        return selector.needs()._layers(critical_layers, self.config.layers)

    def needs_drift(self, selector: Selector) -> bool:
        """Say whether the selector needs CacheBlend's pass, which measures how far cached KV is from fresh KV."""
        if selector.needs().drift and self.config.layers <= DRIFT_LAYER:
            raise JblendError(f"drift is measured at layer {DRIFT_LAYER}, which this model does not have")
        return selector.ratio > 0 and selector.needs().drift

    def _needs_digest(self, selector: Selector) -> bool:
        """Say whether the selector probes only part of each chunk, so that the chunk's tokens must be ranked."""
        return selector.ratio > 0 and bool(self.probed_layers(selector)) and 0 < selector.needs().digest < 1

    @cached_property
    def _learned(self) -> Learned | None:
        """What the profile has learned, if it was learned behind this preamble."""
        return self.profile.for_preamble(self.preamble).learned

    @cached_property
    def _correction(self) -> Correction:
        assert self._learned is not None
        return Correction(self._learned.correction, self.config.vocabulary, *(self._learned.kv_map or ()))

    def _edits(self, method: Method, prompt: TokenPrompt) -> tuple[Edit, ...]:
        """Return the transforms of a request, checked and with their features: any learned one, then the method's."""
        correction = self._correction if self._learned_for(method.selector) else None
        transforms = [transform for transform in (correction, method.transform) if transform is not None]
        edits = tuple(hooked.make_edit(transform, prompt, self.detokenize) for transform in transforms)
        if method.transform and self.hook_checks:
            method.transform._refresh()
            self.hook_checks.check_transform(method.transform, edits[-1].feature_count)
        return edits

    def _learned_for(self, selector: Selector) -> Learned | None:
        return self._learned if selector.needs().calibrated else None

    def _without_learned(self) -> "InputProcessor":
        return self.with_profile(Profile(self.profile.critical_layers))

    def _chunks(self, prompt: TokenPrompt, selector: Selector, digest_share: float) -> tuple[Chunk, ...]:
        """Describe the chunks whose cached KV the request will reuse."""
        if isinstance(selector, FullPrefill):
            return ()
        needs_digest = self._needs_digest(selector)
        salt = prompt.cache_salt
        chunks = []
        first_token = 0
        for index, (source, (start, stop)) in enumerate(zip(prompt.chunk_sources, prompt.chunk_spans, strict=True)):
            if start == stop:
                continue
            ids = source.ids
            needs_ranking = needs_digest and len(ids) > DIGEST_OPENING
            preamble, context = self._encoded_behind(ids, source.context)
            chunk = Chunk(
                start=start,
                ids=ids,
                rows=range(source.offset, source.offset + stop - start),
                key=self.chunk_key(ids, salt, context),
                preamble=self.preamble,
                preamble_length=len(preamble),
                digest_size=digest_size(len(ids), digest_share),
                digest_key=digest_key(self.model_key, self.instruction, ids, salt) if needs_ranking else None,
                adapter=self.adapter,
                encoder=self.encoder,
                encoding_adapter=self.encoding_adapter,
                index=index,
                first_token=first_token,
                context=context,
                is_stored=source.is_stored,
            )
            chunks.append(chunk)
            first_token += stop - start
        return tuple(chunks)
