"""One question, as every reader and generator gives it."""

from dataclasses import dataclass

CHUNKS = 6  # in a prompt, where neither the file nor the task says how many


@dataclass(frozen=True)
class Example:
    """`gold` indexes the documents that the answer needs. Examples of one `source`, such as an article, share text."""

    id: str
    source: int
    question: str
    documents: tuple[str, ...]
    answers: tuple[str, ...]
    gold: frozenset[int]
    chunks: int | None = None  # to fill up to with distractors, unless the task says how many
