"""Read unlabelled passages, and make the prompts of calibration and training from them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain, cycle
from pathlib import Path
from random import Random
from typing import Any
from uuid import uuid4

from jblend import errors
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation.tasks.task import Task
from jblend.host import files
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt

MIN_PASSAGES = 8
MIN_HELD_OUT_PASSAGES = 3
MIN_PASSAGE_CHARACTERS = 200
MAX_PASSAGE_CHARACTERS = 2000
MAX_QUESTION_CHARACTERS = 300
MAX_CONTEXT_TOKENS = 1400  # of its chunks
PASSAGES_PER_CONTEXT = 6
QUESTIONS_PER_CONTEXT = 4
CUT_CHUNK_TOKENS = (48, 64, 96, 128)
# Several layouts, so that what is learned is not that of one system prompt or one way to open an answer.
SYSTEMS = ("Answer from the documents.", None, "You answer questions briefly, using only the text that you are given.")
QUESTION_LAYOUTS = (  # a template for the question, and the answer's start
    ("Question: {}", 'The answer is "'), ("{}", ""), ("Question: {}", 'The answer is "'), ("{}", 'Answer: "'),
)  # fmt: skip
WRITE_A_QUESTION = "Write one short question that the text above answers."
BLANK_LINE = re.compile(r"\n\s*\n")

Context = list[TokenPrompt]  # prompts that ask different questions of the same system prompt and chunks


class ContextKind(Enum):
    """What a context's chunks are."""

    UNRELATED = auto()  # passages from anywhere
    RELATED = auto()  # neighbouring passages, in a new order
    CUT = auto()  # neighbouring passages in their order, cut in mid-sentence


@dataclass(frozen=True)
class Passage:
    """A paragraph, and any questions that came with it. Those of one `source` are parts of one text, in its order."""

    text: str
    source: int
    questions: tuple[str, ...] = ()


def read_passages(paths: Sequence[Path], part: Sequence[float], encoding: str | None = None) -> list[Passage]:
    """Read the share of each file from `part[0]` to `part[1]`, or the sample documents if there are no files.

    Task files give their questions, and never their answers. Other files are text, and are split at blank lines.
    """
    questions_by_passage: dict[tuple[str, object], list[str]] = defaultdict(list)  # by text and source
    for path in paths:
        if files.format_suffix(path) in (".json", ".jsonl", ".parquet"):
            for example in Task.parse(path, {"file": str(path), "part": part, "encoding": encoding}).file_examples:
                for index, document in enumerate(example.documents):
                    questions = questions_by_passage[document, (path, example.source)]  # this also enters the passage
                    if index in example.gold or not example.gold:
                        questions.append(example.question[:MAX_QUESTION_CHARACTERS])
        else:
            paragraphs = BLANK_LINE.split(files.read_text(path, encoding=encoding))
            start, stop = (round(share * len(paragraphs)) for share in part)
            for paragraph in paragraphs[start:stop]:
                questions_by_passage.setdefault((paragraph, path), [])
    if not paths:  # every three sample documents count as one source
        questions_by_passage = {(text, index // 3): [] for index, text in enumerate(sample.documents())}
    return _usable_passages(questions_by_passage)


def passages_of(texts: Sequence[Any]) -> list[Passage]:
    """Return the passages of texts in memory, which count as parts of one source.

    A string is split at blank lines. A dict is one passage, as `text`, and may have its `questions`.
    """
    questions_by_passage: dict[tuple[str, object], list[str]] = defaultdict(list)
    for index, given in enumerate(texts):
        with errors.prefixed(f"text {index}"):
            if isinstance(given, Mapping):
                errors.require_known("field", given, ("text", "questions"))
                questions = questions_by_passage[errors.require_text("text", given.get("text")), None]
                for question in errors.require_list("questions", given.get("questions", ()), "strings"):
                    questions.append(errors.require_text("a question", question)[:MAX_QUESTION_CHARACTERS])
            else:
                for paragraph in BLANK_LINE.split(files.unix_line_ends(errors.require_text("it", given))):
                    questions_by_passage.setdefault((paragraph, None), [])
    return _usable_passages(questions_by_passage)


def _usable_passages(questions_by_passage: Mapping[tuple[str, object], list[str]]) -> list[Passage]:
    """Drop passages that are short or repeated, and cut long ones. The keys are (text, source)."""
    source_numbers: dict[object, int] = {}
    passages: dict[str, Passage] = {}
    for (text, source), questions in questions_by_passage.items():
        if len(text.strip()) >= MIN_PASSAGE_CHARACTERS:
            source_number = source_numbers.setdefault(source, len(source_numbers))
            passages[text] = Passage(text[:MAX_PASSAGE_CHARACTERS], source_number, tuple(questions))
    if len(passages) < MIN_PASSAGES:
        raise JblendError(
            f"learning needs {MIN_PASSAGES} different passages of at least {MIN_PASSAGE_CHARACTERS} characters, "
            f"with blank lines between them, and found {len(passages)}"
        )
    return list(passages.values())


def split_held_out(passages: list[Passage]) -> tuple[list[Passage], list[Passage]]:
    """Return the passages to learn from, and the last quarter. The cut moves back to a source's start if it is near."""
    cut = len(passages) - max(len(passages) // 4, MIN_HELD_OUT_PASSAGES)
    source_start = [passage.source for passage in passages].index(passages[cut].source)
    if source_start >= cut * 3 // 4:
        cut = source_start
    return passages[:cut], passages[cut:]


def make_contexts(
    passages: list[Passage], engine: Engine, seed: int = 0, written_questions: dict[str, str] | None = None
) -> Iterator[Context]:
    """Yield seeded contexts without end. Where none of a context's passages has a question, the model writes some.

    `written_questions` has those that it has written before, by the passage's text. New ones are added to it.
    """
    processor = engine.input_processor
    max_tokens = min(MAX_CONTEXT_TOKENS, processor.limits.context // 3)
    random = Random(seed)
    written_questions = {} if written_questions is None else written_questions
    for kind in cycle([ContextKind.UNRELATED, ContextKind.CUT, ContextKind.UNRELATED, ContextKind.RELATED]):
        drawn = _draw_passages(passages, kind, random)
        while len(drawn) > 1 and sum(len(processor.tokenize_document(passage.text)) for passage in drawn) > max_tokens:
            drawn.pop()
        documents = [passage.text for passage in drawn]

        # Each question is about one passage, its subject. Where there are too few, subjects repeat.
        subjects = [passage for passage in drawn if passage.questions] or drawn
        subjects = (random.sample(subjects, len(subjects)) * QUESTIONS_PER_CONTEXT)[:QUESTIONS_PER_CONTEXT]
        unasked = dict.fromkeys(subject.text for subject in subjects if not subject.questions)
        written_questions |= _write_questions(
            engine, [text for text in unasked if text not in written_questions], max_tokens
        )

        system = random.choice(SYSTEMS)
        cut_size = random.choice(CUT_CHUNK_TOKENS)
        layouts = random.sample(QUESTION_LAYOUTS, len(QUESTION_LAYOUTS))
        prompts = []
        for subject, (template, answer_start) in zip(subjects, layouts, strict=True):
            question = template.format(random.choice(subject.questions or [written_questions[subject.text]]))
            prompt = processor.tokenize(
                Prompt(system=system, documents=documents, question=question, answer_start=answer_start)
            )
            chunks = tuple(chunk[:max_tokens] for chunk in prompt.chunks)
            if kind is ContextKind.CUT:
                ids = tuple(chain(*chunks))
                chunks = tuple(ids[start : start + cut_size] for start in range(0, len(ids), cut_size))
            prompts.append(replace(prompt, chunks=chunks))
        yield prompts


def _draw_passages(passages: list[Passage], kind: ContextKind, random: Random) -> list[Passage]:
    if kind is ContextKind.UNRELATED:
        return random.sample(passages, min(PASSAGES_PER_CONTEXT, len(passages)))
    source = random.choice(passages).source
    same_source = [passage for passage in passages if passage.source == source]
    first = random.randint(0, max(len(same_source) - PASSAGES_PER_CONTEXT, 0))
    neighbours = same_source[first : first + PASSAGES_PER_CONTEXT]
    return neighbours if kind is ContextKind.CUT else random.sample(neighbours, len(neighbours))


def _write_questions(engine: Engine, texts: list[str], max_passage_tokens: int) -> dict[str, str]:
    """Have the model write a question about each text, as one batch."""
    salt = uuid4().hex  # a hit in the prefix cache changes rounding, and a resumed run has another cache
    prompts = []
    for text in texts:
        prompt = engine.tokenize(Prompt(documents=[text], question=WRITE_A_QUESTION, answer_start="Question:"))
        prompts.append(replace(prompt, chunks=(prompt.chunks[0][:max_passage_tokens],), cache_salt=salt))
    completions = engine.generate(prompts, Sampling(24, stop=("?", "\n")), FullPrefill())
    return {text: completion.text.strip() + "?" for text, completion in zip(texts, completions, strict=True)}
