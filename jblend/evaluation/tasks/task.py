"""A task's settings, and how they turn its examples into prompts."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from jblend import errors
from jblend.engine import InputProcessor
from jblend.errors import JblendError
from jblend.evaluation.metrics import LEAD_METRICS, OFFICIAL
from jblend.evaluation.official import NEED_ALL_ANSWERS
from jblend.evaluation.tasks.example import DEFAULT_CHUNKS, Example
from jblend.evaluation.tasks.generators import GENERATORS, generate_example
from jblend.evaluation.tasks.readers import FORMS, ROWS, parse_rows, read_examples
from jblend.evaluation.tasks.tokenizing import cut_at_sentences, framed_prompt, span_of_words
from jblend.evaluation.tasks.wording import ANSWER_STYLES, Wording, default_wording
from jblend.host.schema import Schema
from jblend.messages.request import Sampling
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt

log = logging.getLogger(__name__)

DEFAULT_GENERATED_EXAMPLES = 100
DEFAULT_MAX_CHUNK_TOKENS = 512  # of a benchmark's one long text
ORDERS = ("given", "shuffled", "gold_first", "gold_last")
CHOICES = {
    "form": FORMS,
    "generator": tuple(GENERATORS),
    "order": ORDERS,
    "metric": LEAD_METRICS,
    "answer_style": ANSWER_STYLES,
}
# The fields that have no meaning for each source of examples, and for a benchmark that words its own prompts.
INAPPLICABLE = {
    "file": ("facts", "sentences"),
    "rows": ("facts", "sentences", "encoding"),
    "generator": ("form", "encoding", "part", "whole_article"),
}
INAPPLICABLE_IN_A_FRAME = ("chunks", "order", "system", "question", "answer_start", "answer_style")
# The fields that rows leave out: the data counts by its hash, and `answer_style` by the defaults that it gives.
UNRECORDED = ("name", "file", "rows", "form", "encoding", "examples", "answer_style")
RECORDED_IF_SET = ("max_chunk_tokens", "question_span")  # so that rows from before these fields still match


class LabelledChunk(NamedTuple):
    """A chunk's tokens, and whether the answer needs them."""

    ids: TokenIds
    is_gold: bool


class Task(Schema):
    """One of a sweep's `tasks`. docs/tasks.md describes the fields. Rows record them by name and in this order."""

    # Where the examples come from.
    file: str | None = None
    rows: Any = Field(default=None, repr=False)
    form: str | None = None
    encoding: str | None = None
    part: tuple[float, ...] = (0.0, 1.0)
    whole_article: bool = False
    generator: str | None = None
    facts: int = Field(default=3, ge=1, le=100)
    sentences: int = Field(default=8, ge=1, le=1000)
    examples: int | None = Field(default=None, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)
    # How an example becomes a prompt.
    chunks: int | None = Field(default=None, ge=1, le=1000)
    chunk_tokens: int | None = Field(default=None, ge=1, le=2**20)
    max_chunk_tokens: int | None = Field(default=None, ge=8, le=2**20)
    order: str = "given"
    question_span: bool = True
    # How it is put and answered. The defaults of the rest depend on the data, so read them through `wording`.
    answer_style: str | None = None
    system: str | None = None
    question: str | None = None
    answer_start: str | None = None
    stop: tuple[str, ...] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    metric: str = ""
    name: str = Field(default="", validate_default=True)

    @field_validator(*CHOICES)
    @classmethod
    def _check_choice(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        if value != cls.model_fields[name].default:
            errors.require_known(name, [value], CHOICES[name])
        return value

    @field_validator("rows")
    @classmethod
    def _check_rows(cls, rows: Any) -> tuple[Any, ...] | None:
        """Take all the rows now, since an iterator can be read only once."""
        if hasattr(rows, "iterrows"):  # a DataFrame would yield the names of its columns
            raise JblendError('rows must be dicts; for a DataFrame, give df.to_dict("records")')
        return None if rows is None else errors.require_list("rows", rows, "dicts")

    @field_validator("part", mode="before")
    @classmethod
    def _check_part(cls, value: Any) -> tuple[float, ...]:
        part = [errors.require_finite("part", share, 0, 1) for share in errors.require_list("part", value, "numbers")]
        if len(part) != 2 or part[0] >= part[1]:
            raise errors.invalid_value("part", "a start and a later end, such as [0.5, 1]", part)
        return tuple(part)

    @field_validator("stop", mode="before")
    @classmethod
    def _check_stop(cls, stop: Any) -> Any:
        return None if stop is None else Sampling(stop=stop).stop

    @field_validator("name")
    @classmethod
    def _default_name(cls, name: str, info: ValidationInfo) -> str:
        return name or info.data.get("generator") or Path(info.data.get("file") or ROWS).stem

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        sources = [name for name in INAPPLICABLE if getattr(self, name) is not None]
        if len(sources) != 1:
            raise JblendError("give either a file, rows or a generator")
        if self.generator and self.metric == OFFICIAL:
            raise JblendError("a generator has no official score, since it is no benchmark")
        if self.question is not None and "{question}" not in self.question:
            raise errors.invalid_value("question", "a text that holds {question}", self.question)
        if self.chunk_tokens and self.max_chunk_tokens:
            raise JblendError("give either chunk_tokens, which cuts anywhere, or max_chunk_tokens")
        self._refuse_fields(INAPPLICABLE[sources[0]], ROWS if self.rows is not None else f"a {sources[0]}")
        return self

    def _refuse_fields(self, names: tuple[str, ...], what: str) -> None:
        for name in names:
            if getattr(self, name) != Task.model_fields[name].default:
                raise JblendError(f"{name} has no meaning for {what}")

    @property
    def origin(self) -> str:
        """What messages call the task's data."""
        return self.file or self.generator or ROWS

    @cached_property
    def wording(self) -> Wording:
        """The prompt's words and the answer's limits: those that the task gives, and else its data's defaults."""
        has_instruction = self.system is not None or self.question is not None
        defaults = default_wording(self.file_examples or self.chosen, self.answer_style, has_instruction)
        if self.generator:
            defaults = defaults._replace(metric="string_match")
        given = {name: getattr(self, name) for name in Wording._fields}
        given["metric"] = self.metric or None
        return defaults._replace(**{name: value for name, value in given.items() if value is not None})

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.wording.max_tokens, stop=self.wording.stop)

    @property
    def lead_metric(self) -> str:
        """The score that the report leads with."""
        return self.wording.metric

    @cached_property
    def file_examples(self) -> list[Example]:
        """All examples in the `part` of the file or the rows. It cuts between sources, so parts share no article."""
        if self.rows is not None:
            examples = parse_rows(self.rows, self.form, self.whole_article)
        elif self.file is not None:
            examples = read_examples(Path(self.file), self.form, self.whole_article, self.encoding)
        else:
            return []
        if examples[0].frame:
            self._refuse_fields(INAPPLICABLE_IN_A_FRAME, f"{self.origin}, whose benchmark words its own prompts")
        source_count = examples[-1].source + 1
        start, stop = (round(share * source_count) for share in self.part)
        examples = [example for example in examples if start <= example.source < stop]
        if not examples:
            raise JblendError(f"part {list(self.part)} of {self.origin} holds no questions")
        return examples

    @cached_property
    def chosen(self) -> list[Example]:
        """The examples to run. Their order is seeded, so that asking for more keeps the earlier ones."""
        if self.generator:
            documents = self.chunks or DEFAULT_CHUNKS
            return [
                generate_example(self.generator, self.seed, index, self.facts, documents, self.sentences)
                for index in range(self.examples or DEFAULT_GENERATED_EXAMPLES)
            ]
        available = len(self.file_examples)
        if self.examples and self.examples > available:
            raise JblendError(f"examples is {self.examples:,}, and that part of {self.origin} has {available:,}")
        return Random(self.seed).sample(self.file_examples, available)[: self.examples]

    def settings(self) -> dict[str, Any]:
        """Return all that shapes a row. Data counts by a hash of its examples, however it is named or stored."""
        data_hash = hashlib.sha256()
        for example in self.file_examples:
            contents = (example.id, example.question, example.documents, example.listed_answers, sorted(example.gold))
            data_hash.update(ascii(contents).encode())
            if example.frame:
                data_hash.update(ascii(tuple(example.frame)).encode())
        recorded = {
            name: getattr(self, name)
            for name in Task.model_fields
            if name not in UNRECORDED and (name not in RECORDED_IF_SET or getattr(self, name))
        }
        return recorded | self.wording._asdict() | {"data": data_hash.hexdigest()[:16]}

    def resuming(self, recorded: Mapping[str, Any]) -> Self:
        """Return the task that goes on from rows with these `settings()`.

        Rows that were measured without `question_span` get more of their kind, unless the task asks for it by name.
        """
        if "question_span" in recorded or "question_span" in self.model_fields_set:
            return self
        log.info("%s goes on with question_span = false, as its earlier rows were measured", self.name)
        return self.model_copy(update={"question_span": False})

    def gold_replies(self, example: Example) -> list[str]:
        """Return each right reply as the model would write it next. Where all answers are asked for, there is one."""
        replies = [answer.strip() for answer in example.answers]
        if self.lead_metric == "string_match" or example.benchmark in NEED_ALL_ANSWERS:
            replies = [", ".join(replies)]
        prompt_end = self.wording.answer_start
        if example.frame:
            replies = [example.frame.reply.replace("{answer}", reply) for reply in replies]
            prompt_end = example.frame.after_question if example.frame.is_raw else ""
        needs_space = prompt_end[-1:].isalnum() or prompt_end.endswith(":")
        return [" " + reply if needs_space else reply for reply in replies]

    def prompt(self, index: int, processor: InputProcessor) -> TokenPrompt:
        """Tokenize one of the `chosen` examples, and give its chunks the task's size, number and order."""
        example = self.chosen[index]
        if example.frame:
            size = self.max_chunk_tokens or DEFAULT_MAX_CHUNK_TOKENS
            prompt = framed_prompt(example, processor, size, self.wording.max_tokens)
            chunks = self._rechunk([LabelledChunk(ids, is_gold=False) for ids in prompt.chunks])
        else:
            prompt = processor.tokenize(self._text_prompt(example))
            documents = [LabelledChunk(ids, number in example.gold) for number, ids in enumerate(prompt.chunks)]
            chunks = self._cut(documents, example.documents, processor)
            chunks = self._arrange(chunks, example, Random(f"{self.seed} {index}"), processor)
        span = prompt.question_span if self.question_span else None
        return replace(prompt, chunks=tuple(chunk.ids for chunk in chunks), question_span=span)

    def _text_prompt(self, example: Example) -> Prompt:
        """Word the example's question. Its span has the question's own words, and none of the template's."""
        before, _, after = self.wording.question.rpartition("{question}")
        before = before.replace("{question}", example.question)
        return Prompt(
            system=self.wording.system or None,
            documents=example.documents,
            question=before + example.question + after,
            answer_start=self.wording.answer_start,
            question_span=span_of_words(before, example.question),
        )

    def _arrange(
        self, chunks: list[LabelledChunk], example: Example, random: Random, processor: InputProcessor
    ) -> list[LabelledChunk]:
        """Give an example's chunks the task's number and order."""
        count = self.chunks or example.default_chunks
        if count and not self.generator:
            # Drop the last chunks, but never a gold one, or else add distractors at random places.
            gold = [number for number, chunk in enumerate(chunks) if chunk.is_gold]
            others = [number for number, chunk in enumerate(chunks) if not chunk.is_gold]
            count = max(count, len(gold))
            chunks = [chunks[number] for number in sorted((gold + others)[:count])]
            for distractor in islice(self._distractors(example, random, processor), count - len(chunks)):
                chunks.insert(random.randint(0, len(chunks)), distractor)
            if self.chunks and len(chunks) < count:
                raise JblendError(f"chunks is {count:,}, and the task's text makes only {len(chunks):,}")

        if self.order == "shuffled":
            random.shuffle(chunks)
        elif self.order != "given":
            chunks.sort(key=lambda chunk: chunk.is_gold, reverse=self.order == "gold_first")
        return chunks

    @cached_property
    def _source_by_document(self) -> dict[str, int]:
        return {document: example.source for example in self.file_examples for document in example.documents}

    def _distractors(self, example: Example, random: Random, processor: InputProcessor) -> Iterator[LabelledChunk]:
        """Yield the chunks of other sources' documents. The documents come in a random order."""
        documents = list(self._source_by_document)
        for document in random.sample(documents, len(documents)):
            if self._source_by_document[document] != example.source and document not in example.documents:
                whole = LabelledChunk(processor.tokenize_document(document), is_gold=False)
                yield from self._cut([whole], (document,), processor)

    def _cut(
        self, documents: list[LabelledChunk], texts: tuple[str, ...], processor: InputProcessor
    ) -> list[LabelledChunk]:
        """Cut tokenized documents by `max_chunk_tokens` or by `chunk_tokens`. `texts` has the text of each."""
        if not self.max_chunk_tokens:
            return self._rechunk(documents)
        assert processor.tokenizer is not None
        chunks = []
        for document, text in zip(documents, texts, strict=True):
            pieces = [document.ids]
            if len(document.ids) > self.max_chunk_tokens:  # every document ends in a blank line
                pieces = cut_at_sentences(text.rstrip() + "\n\n", self.max_chunk_tokens, processor.tokenizer)
            chunks += [LabelledChunk(ids, document.is_gold) for ids in pieces if ids]
        return chunks

    def _rechunk(self, chunks: list[LabelledChunk]) -> list[LabelledChunk]:
        """Join the chunks and cut every `chunk_tokens` tokens, even in mid-sentence. Without that, drop empty ones."""
        size = self.chunk_tokens
        if not size:
            return [chunk for chunk in chunks if chunk.ids]
        ids = tuple(chain.from_iterable(chunk.ids for chunk in chunks))
        token_is_gold = [chunk.is_gold for chunk in chunks for _ in chunk.ids]
        return [
            LabelledChunk(ids[start : start + size], any(token_is_gold[start : start + size]))
            for start in range(0, len(ids), size)
        ]
