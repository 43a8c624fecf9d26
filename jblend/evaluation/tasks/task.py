"""A task's settings, and how they turn its examples into prompts."""

import hashlib
from collections.abc import Iterator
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
from jblend.evaluation.official import LEAD_WITH_OFFICIAL
from jblend.evaluation.tasks.example import DEFAULT_CHUNKS, Example
from jblend.evaluation.tasks.generators import GENERATORS, generate_example
from jblend.evaluation.tasks.readers import FORMS, read_examples
from jblend.host.schema import Schema
from jblend.messages.request import Sampling
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt

DEFAULT_GENERATED_EXAMPLES = 100
ORDERS = ("given", "shuffled", "gold_first", "gold_last")
CHOICES = {"form": FORMS, "generator": tuple(GENERATORS), "order": ORDERS, "metric": LEAD_METRICS}


class LabelledChunk(NamedTuple):
    """A chunk's tokens, and whether the answer needs them."""

    ids: TokenIds
    is_gold: bool


class Task(Schema):
    """One of a sweep's `tasks`. docs/evaluation.md describes the fields. Rows record them by name and in this order."""

    # Where the examples come from.
    file: str | None = None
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
    order: str = "given"
    system: str = "Answer from the documents."
    question: str = "Question: {question}"
    answer_start: str = 'The answer is "'
    # How it is answered and reported.
    stop: tuple[str, ...] = ('"',)
    max_tokens: int = Field(default=24, ge=1)
    metric: str = ""  # read it through `lead_metric`
    name: str = Field(default="", validate_default=True)

    @field_validator(*CHOICES)
    @classmethod
    def _check_choice(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        if value != cls.model_fields[name].default:
            errors.require_known(name, [value], CHOICES[name])
        return value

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
        return Sampling(stop=stop).stop

    @field_validator("name")
    @classmethod
    def _default_name(cls, name: str, info: ValidationInfo) -> str:
        return name or info.data.get("generator") or Path(info.data.get("file") or "").stem

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.file is None) == (self.generator is None):
            raise JblendError("give either a file or a generator")
        if self.generator and self.metric == OFFICIAL:
            raise JblendError("a generator has no official score, since it is no benchmark")
        if "{question}" not in self.question:
            raise errors.invalid_value("question", "a text that holds {question}", self.question)
        inapplicable = ("form", "encoding", "part", "whole_article") if self.generator else ("facts", "sentences")
        for name in inapplicable:
            if getattr(self, name) != Task.model_fields[name].default:
                raise JblendError(f"{name} has no meaning for a {'generator' if self.generator else 'file'}")
        return self

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, stop=self.stop)

    @property
    def lead_metric(self) -> str:
        """The score that the report leads with."""
        if self.generator:
            return self.metric or "string_match"
        return self.metric or (OFFICIAL if self.file_examples[0].benchmark in LEAD_WITH_OFFICIAL else "word_f1")

    @cached_property
    def file_examples(self) -> list[Example]:
        """All examples in the file's `part`. It cuts between sources, so two parts of a file share no article."""
        if self.file is None:
            return []
        examples = read_examples(Path(self.file), self.form, self.whole_article, self.encoding)
        source_count = examples[-1].source + 1
        start, stop = (round(share * source_count) for share in self.part)
        examples = [example for example in examples if start <= example.source < stop]
        if not examples:
            raise JblendError(f"part {list(self.part)} of {self.file} holds no questions")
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
            raise JblendError(f"examples is {self.examples:,}, and that part of {self.file} has {available:,}")
        return Random(self.seed).sample(self.file_examples, available)[: self.examples]

    def settings(self) -> dict[str, Any]:
        """Return all that shapes a row. A file counts by a hash of its examples, however it is named or encoded."""
        data_hash = hashlib.sha256()
        for example in self.file_examples:
            contents = (example.id, example.question, example.documents, example.answers, sorted(example.gold))
            data_hash.update(ascii(contents).encode())
        recorded = [name for name in Task.model_fields if name not in ("name", "file", "form", "encoding", "examples")]
        derived = {"metric": self.lead_metric, "data": data_hash.hexdigest()[:16]}
        return {name: getattr(self, name) for name in recorded} | derived

    def prompt(self, index: int, processor: InputProcessor) -> TokenPrompt:
        """Tokenize one of the `chosen` examples, and give its chunks the task's size, number and order."""
        example = self.chosen[index]
        random = Random(f"{self.seed} {index}")
        question = self.question.replace("{question}", example.question)
        text_prompt = Prompt(
            system=self.system or None, documents=example.documents, question=question, answer_start=self.answer_start
        )
        prompt = processor.tokenize(text_prompt)
        chunks = self._rechunk([LabelledChunk(ids, number in example.gold) for number, ids in enumerate(prompt.chunks)])

        count = self.chunks or example.default_chunks
        if self.file and count:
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
        return replace(prompt, chunks=tuple(chunk.ids for chunk in chunks))

    @cached_property
    def _source_by_document(self) -> dict[str, int]:
        return {document: example.source for example in self.file_examples for document in example.documents}

    def _distractors(self, example: Example, random: Random, processor: InputProcessor) -> Iterator[LabelledChunk]:
        """Yield the chunks of other sources' documents. The documents come in a random order."""
        documents = list(self._source_by_document)
        for document in random.sample(documents, len(documents)):
            if self._source_by_document[document] != example.source and document not in example.documents:
                yield from self._rechunk([LabelledChunk(processor.tokenize_document(document), is_gold=False)])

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
