"""A task's settings, and how they turn its examples into prompts."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any

from jblend import errors
from jblend.engine import InputProcessor
from jblend.errors import JblendError
from jblend.evaluation.tasks.example import CHUNKS, Example
from jblend.evaluation.tasks.generators import GENERATORS, generate
from jblend.evaluation.tasks.readers import FORMS, read_examples
from jblend.messages.request import Sampling
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt

ORDERS = ("given", "shuffled", "gold_first", "gold_last")
SCORES = ("word_f1", "exact_match", "rouge_l", "string_match")
MOST_EXAMPLES, MOST_CHUNKS = 100_000, 1_000
Marked = tuple[TokenIds, bool]  # a chunk, and whether it is gold


@dataclass(frozen=True, kw_only=True)
class Task:
    """docs/evaluation.md describes the fields."""

    name: str = ""
    file: str | None = None
    form: str | None = None
    part: Sequence[float] = (0.0, 1.0)
    whole_article: bool = False
    generator: str | None = None
    facts: int = 3
    sentences: int = 8
    examples: int | None = None
    seed: int = 0
    chunks: int | None = None
    chunk_tokens: int | None = None
    order: str = "given"
    system: str = "Answer from the documents."
    question: str = "Question: {question}"
    answer_start: str = 'The answer is "'
    stop: str | Sequence[str] = '"'
    max_tokens: int = 24
    metric: str = ""

    def __post_init__(self) -> None:
        if (self.file is None) == (self.generator is None):
            raise JblendError("give either a file or a generator")
        settle = lambda name, value: object.__setattr__(self, name, value)
        if self.file is not None:
            errors.require_text("file", self.file)
        for name, allowed in (("form", FORMS), ("generator", GENERATORS), ("order", ORDERS), ("metric", SCORES)):
            if getattr(self, name) != getattr(Task, name):
                errors.require_known(name, [errors.require_text(name, getattr(self, name))], allowed)
        for name in ("name", "system", "question", "answer_start"):
            errors.require_text(name, getattr(self, name))
        sizes = {
            "examples": MOST_EXAMPLES,
            "chunks": MOST_CHUNKS,
            "chunk_tokens": 2**20,
            "facts": 100,
            "sentences": 1000,
        }
        for name, most in sizes.items():
            if getattr(self, name) is not None or name in ("facts", "sentences"):
                errors.require_int(name, getattr(self, name), 1, most)
        errors.require_int("seed", self.seed)
        errors.require_bool("whole_article", self.whole_article)
        settle(
            "part",
            tuple(
                errors.require_finite("part", each, 0, 1) for each in errors.require_list("part", self.part, "numbers")
            ),
        )
        if len(self.part) != 2 or self.part[0] >= self.part[1]:
            raise errors.invalid_value("part", "a start and a later end, such as [0.5, 1]", list(self.part))
        if "{question}" not in self.question:
            raise errors.invalid_value("question", "a text that holds {question}", self.question)
        foreign = ("form", "part", "whole_article") if self.generator else ("facts", "sentences")
        if unused := [name for name in foreign if getattr(self, name) != getattr(Task, name)]:
            raise JblendError(f"{unused[0]} has no meaning for a {'generator' if self.generator else 'file'}")
        settle("stop", self.sampling.stop)
        settle("name", self.name or self.generator or Path(self.file or "").stem)
        settle("metric", self.metric or ("string_match" if self.generator else "word_f1"))

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, stop=self.stop)

    @cached_property
    def chosen(self) -> list[Example]:
        """In a seeded order, so that asking for more keeps those before."""
        if self.generator:
            shape = self.facts, self.chunks or CHUNKS, self.sentences
            return [generate(self.generator, self.seed, index, *shape) for index in range(self.examples or 100)]
        if self.examples and self.examples > len(self.pool):
            raise JblendError(f"examples is {self.examples:,}, and that part of {self.file} has {len(self.pool):,}")
        return Random(self.seed).sample(self.pool, len(self.pool))[: self.examples]

    def settings(self) -> dict[str, Any]:
        """All that shapes a row. A file counts by the examples in it, however it is named or encoded."""
        data = hashlib.sha256()
        for each in self.pool:
            data.update(ascii((each.id, each.question, each.documents, each.answers, sorted(each.gold))).encode())
        kept = {name: value for name, value in asdict(self).items() if name not in ("name", "file", "form", "examples")}
        return kept | {"data": data.hexdigest()[:16]}

    def prompt(self, index: int, processor: InputProcessor) -> TokenPrompt:
        example, random = self.chosen[index], Random(f"{self.seed} {index}")
        question = self.question.replace("{question}", example.question)
        text = Prompt(
            system=self.system or None, documents=example.documents, question=question, answer_start=self.answer_start
        )
        prompt = processor.tokenize(text)
        chunks = self._cut([(ids, at in example.gold) for at, ids in enumerate(prompt.chunks)])
        if self.file and (count := self.chunks or example.chunks):
            count = max(count, sum(gold for _, gold in chunks))
            kept = sorted(sorted(range(len(chunks)), key=lambda at: not chunks[at][1])[:count])
            chunks = [chunks[at] for at in kept]
            for distractor in islice(self._distractors(example, random, processor), count - len(chunks)):
                chunks.insert(random.randint(0, len(chunks)), distractor)
            if self.chunks and len(chunks) < count:
                raise JblendError(f"chunks is {count:,}, and the task's text makes only {len(chunks):,}")
        if self.order == "shuffled":
            random.shuffle(chunks)
        elif self.order != "given":
            chunks.sort(key=lambda each: each[1] == (self.order == "gold_last"))
        return replace(prompt, chunks=tuple(ids for ids, _ in chunks))

    @cached_property
    def pool(self) -> list[Example]:
        """`part` cuts between sources, so two parts of a file share no article."""
        if self.file is None:
            return []
        examples = read_examples(Path(self.file), self.form, self.whole_article)
        start, stop = (round(share * (examples[-1].source + 1)) for share in self.part)
        if not (pool := [each for each in examples if start <= each.source < stop]):
            raise JblendError(f"part {list(self.part)} of {self.file} holds no questions")
        return pool

    @cached_property
    def _sources(self) -> dict[str, int]:
        return {document: each.source for each in self.pool for document in each.documents}

    def _distractors(self, example: Example, random: Random, processor: InputProcessor) -> Iterator[Marked]:
        documents = list(self._sources)
        for document in random.sample(documents, len(documents)):
            if self._sources[document] != example.source and document not in example.documents:
                yield from self._cut([(processor.tokenize_document(document), False)])

    def _cut(self, chunks: list[Marked]) -> list[Marked]:
        """Every `chunk_tokens` tokens of the joined documents, wherever in a sentence that falls."""
        if not (size := self.chunk_tokens):
            return [each for each in chunks if each[0]]
        ids = tuple(chain.from_iterable(ids for ids, _ in chunks))
        gold = [marked for each, marked in chunks for _ in each]
        return [(ids[at : at + size], any(gold[at : at + size])) for at in range(0, len(ids), size)]
