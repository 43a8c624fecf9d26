"""Make the prompts of calibration and training from unlabelled passages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import chain, cycle
from random import Random
from typing import Any
from uuid import uuid4

from jblend.engine import Engine
from jblend.learn.corpus import Passage
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill
from jblend.text.prompt import Prompt, Source, TokenIds, TokenPrompt

MAX_CONTEXT_TOKENS = 1400  # of its chunks
PASSAGES_PER_CONTEXT = 6
QUESTIONS_PER_CONTEXT = 4
CUT_CHUNK_TOKENS = (48, 64, 96, 128)
LINK_TOKENS = 256
LINKED_SHARE = 0.3
# Several wordings, so that what is learned is not that of one system prompt or one way to open an answer.
SYSTEMS = ("Answer from the documents.", None, "You answer questions briefly, using only the text that you are given.")
QUESTION_WORDINGS = (  # a template for the question, and the answer's start
    ("Question: {}", 'The answer is "'), ("{}", ""), ("Question: {}", 'The answer is "'), ("{}", 'Answer: "'),
)  # fmt: skip
LABELS = ("[{}] ", "Document {}:\n", "source: notes/{}.txt\n\n")
WRITE_A_QUESTION = "Write one short question that the text above answers."

Context = list[TokenPrompt]  # prompts that ask different questions, and are the same up to the last chunk's end


class Kind(Enum):
    """What a context's chunks are."""

    UNRELATED = auto()  # passages from anywhere in one file
    RELATED = auto()  # neighbouring passages, in a new order
    CUT = auto()  # neighbouring passages in their order, cut in mid-sentence


class Shape(Enum):
    """Where a context's documents stand."""

    PLAIN = auto()  # they open the user's turn
    LABELLED = auto()  # the same, each behind a label
    IN_SYSTEM = auto()  # in the system message
    QUESTION_FIRST = auto()  # behind the question. Their KV depends on it, so such a context has only one.


KINDS = (Kind.UNRELATED, Kind.CUT, Kind.UNRELATED, Kind.RELATED)
# Their number shares no factor with that of `KINDS`, so every pair comes up.
SHAPES = (Shape.PLAIN, Shape.LABELLED, Shape.PLAIN, Shape.IN_SYSTEM, Shape.PLAIN, Shape.PLAIN, Shape.QUESTION_FIRST)


class ContextMaker:
    """Draws seeded contexts. Where none of a context's passages has a question, the model writes some."""

    def __init__(
        self, engine: Engine, passages: list[Passage], seed: int = 0, written_questions: dict[str, str] | None = None
    ) -> None:
        """`written_questions` has those that the model has written before, by the passage's text, and gets new ones."""
        self._engine = engine
        self._tokenize = engine.input_processor.tokenize_document
        self._max_tokens = min(MAX_CONTEXT_TOKENS, engine.input_processor.limits.context // 3)
        self._random = Random(seed)
        self._written_questions = {} if written_questions is None else written_questions
        self._by_file = defaultdict(list)
        self._by_source = defaultdict(list)
        for passage in passages:
            self._by_file[passage.file].append(passage)
            self._by_source[passage.source].append(passage)

    def plain(self) -> Iterator[Context]:
        """Yield contexts without end, whose chunks have no gaps and no links."""
        for kind in cycle(KINDS):
            yield self._context(kind, Shape.PLAIN, PASSAGES_PER_CONTEXT, is_linked=False)

    def varied(self, questions: int = QUESTIONS_PER_CONTEXT, passages: tuple[int, int] = (3, 8)) -> Iterator[Context]:
        """Yield contexts of every shape, without end. Some are linked, as an index links them.

        `passages` is the fewest and the most that a context has.
        """
        for kind, shape in zip(cycle(KINDS), cycle(SHAPES)):
            size = self._random.randint(*passages)
            yield self._context(kind, shape, size, self._random.random() < LINKED_SHARE, questions)

    def _context(
        self, kind: Kind, shape: Shape, size: int, is_linked: bool, questions: int = QUESTIONS_PER_CONTEXT
    ) -> Context:
        random = self._random
        drawn = self._draw(kind, size)
        system = random.choice(SYSTEMS)
        label = random.choice(LABELS) if shape is Shape.LABELLED and kind is not Kind.CUT else ""
        sources = self._sources(drawn, random.choice(CUT_CHUNK_TOKENS) if kind is Kind.CUT else None, is_linked)
        wordings = cycle(random.sample(QUESTION_WORDINGS, len(QUESTION_WORDINGS)))
        prompts = []
        for question in self._questions(drawn, 1 if shape is Shape.QUESTION_FIRST else questions):
            template, answer_start = next(wordings)
            messages = _messages(shape, system, label, drawn, template.format(question))
            prompt = self._engine.tokenize(Prompt.from_messages(messages, answer_start=answer_start, one_round=True))
            chunks = tuple(source.ids for source in sources)
            gaps = prompt.gaps if label else ()
            prompts.append(replace(prompt, chunks=chunks, gaps=gaps, sources=sources if is_linked else ()))
        return prompts

    def _draw(self, kind: Kind, size: int) -> list[Passage]:
        """Draw up to `size` passages, and as many as fit. Each file has the same chance, whatever its size."""
        random = self._random
        passages = random.choice(list(self._by_file.values()))
        if kind is Kind.UNRELATED:
            drawn = random.sample(passages, min(size, len(passages)))
        else:
            first = random.randint(0, max(len(passages) - size, 0))
            drawn = passages[first : first + size]
            if kind is Kind.RELATED:
                random.shuffle(drawn)
        while len(drawn) > 1 and sum(len(self._tokenize(passage.text)) for passage in drawn) > self._max_tokens:
            drawn.pop()
        return drawn

    def _sources(self, drawn: list[Passage], cut_size: int | None, is_linked: bool) -> tuple[Source, ...]:
        """Return a chunk for each passage, or for every `cut_size` of their tokens."""
        chunks = [self._tokenize(passage.text)[: self._max_tokens] for passage in drawn]
        earlier = [self._text_before(passage) for passage in drawn]
        if cut_size:
            ids = tuple(chain(*chunks))
            starts = range(0, len(ids), cut_size)
            chunks = [ids[start : start + cut_size] for start in starts]
            earlier = [ids[:start] for start in starts]
        return tuple(
            Source(ids, context=before[-LINK_TOKENS:] if is_linked else ())
            for ids, before in zip(chunks, earlier, strict=True)
        )

    def _text_before(self, passage: Passage) -> TokenIds:
        """Return the ids of the passage before this one in its source, if there is one."""
        neighbours = self._by_source[passage.source]
        index = neighbours.index(passage)
        return self._tokenize(neighbours[index - 1].text) if index else ()

    def _questions(self, drawn: list[Passage], count: int) -> list[str]:
        """Return questions that are each about one passage, its subject. Where there are too few, subjects repeat."""
        subjects = [passage for passage in drawn if passage.questions] or drawn
        subjects = (self._random.sample(subjects, len(subjects)) * count)[:count]
        unasked = dict.fromkeys(subject.text for subject in subjects if not subject.questions)
        self._write_questions([text for text in unasked if text not in self._written_questions])
        return [self._random.choice(each.questions or [self._written_questions[each.text]]) for each in subjects]

    def _write_questions(self, texts: list[str]) -> None:
        """Have the model write a question about each text, as one batch."""
        engine = self._engine
        salt = uuid4().hex  # a hit in the prefix cache changes rounding, and a resumed run has another cache
        prompts = []
        for text in texts:
            prompt = engine.tokenize(Prompt(documents=[text], question=WRITE_A_QUESTION, answer_start="Question:"))
            prompts.append(replace(prompt, chunks=(prompt.chunks[0][: self._max_tokens],), cache_salt=salt))
        completions = engine.generate(prompts, Sampling(24, stop=("?", "\n")), FullPrefill())
        for text, completion in zip(texts, completions, strict=True):
            self._written_questions[text] = completion.text.strip() + "?"


def _messages(
    shape: Shape, system: str | None, label: str, passages: Sequence[Passage], question: str
) -> list[dict[str, Any]]:
    """Write a chat of this shape. `label` is a template for the text before each document, or is empty."""

    def text(words: str) -> dict[str, str]:
        return {"type": "text", "text": words}

    documents = []
    for number, passage in enumerate(passages, 1):
        documents += [text(label.format(number))] if label else []
        documents.append({"type": "document", "text": passage.text})
    if shape is Shape.IN_SYSTEM:
        instruction = [text(f"{system}\n\n")] if system else []
        return [{"role": "system", "content": instruction + documents}, {"role": "user", "content": question}]
    content = [text(f"{question}\n\n"), *documents] if shape is Shape.QUESTION_FIRST else [*documents, text(question)]
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": content}]
