"""One question, as every reader and generator gives it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

DEFAULT_CHUNKS = 6  # in a prompt, where neither the file nor the task says how many


class Frame(NamedTuple):
    """A benchmark's own prompt. It reads: opening, documents, before_question, question, after_question."""

    opening: str
    before_question: str
    after_question: str
    is_raw: bool  # it is the model's whole input, with any chat template in it. Otherwise it is one user turn
    may_shorten: bool = False  # whether the documents lose their middle if the model's context cannot hold them
    reply: str = "{answer}"  # how the prompt tells the model to word an answer


@dataclass(frozen=True)
class Example:
    """A question with its documents and its gold answers."""

    id: str
    source: int  # the article or record that it comes from. Examples of one source share text
    question: str
    documents: tuple[str, ...]
    listed_answers: tuple[str, ...]  # as the data has them, for its hash. Everything else reads `answers`
    gold: frozenset[int] = frozenset()  # the indices of the documents that the answer needs
    default_chunks: int | None = None  # how many to fill up to with distractors, unless the task says
    benchmark: str = ""  # whose rules give the official score; see official.py
    classes: tuple[str, ...] = ()  # all the labels of a classification task
    frame: Frame | None = None  # without one, the task words the prompt

    @property
    def answers(self) -> tuple[str, ...]:
        """The gold answers. Blank ones are left out, since any text holds them."""
        return tuple(answer for answer in self.listed_answers if answer.strip())

    def with_gold_from_answers(self) -> Self:
        """Return the example with the first document that holds each answer as gold."""
        lowered = [document.lower() for document in self.documents]
        holders = ([index for index, text in enumerate(lowered) if answer.lower() in text] for answer in self.answers)
        return replace(self, gold=frozenset(indices[0] for indices in holders if indices))
