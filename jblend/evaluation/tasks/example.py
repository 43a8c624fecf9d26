"""One question, as every reader and generator gives it."""

from dataclasses import dataclass

DEFAULT_CHUNKS = 6  # in a prompt, where neither the file nor the task says how many


@dataclass(frozen=True)
class Example:
    """A question with its documents and its gold answers."""

    id: str
    source: int  # the article or record that it comes from. Examples of one source share text
    question: str
    documents: tuple[str, ...]
    answers: tuple[str, ...]
    gold: frozenset[int]  # the indices of the documents that the answer needs
    default_chunks: int | None = None  # how many to fill up to with distractors, unless the task says
    benchmark: str = ""  # whose rules give the official score; see official.py
    classes: tuple[str, ...] = ()  # all the labels of a classification task
