"""Read LongBench v2 and RULER, whose prompts are part of the benchmark.

The sources are THUDM/LongBench (pred.py, prompts/0shot.txt) and NVIDIA/RULER (scripts/data/synthetic).
"""

import re
from typing import NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.tasks.example import Example, Frame
from jblend.evaluation.tasks.records import Record, as_strings, get_field, get_id, get_text

LETTERS = ("A", "B", "C", "D")
# LongBench v2's zero-shot prompt, word for word: with any other, scores would not be the benchmark's.
LONGBENCH_V2_FRAME = Frame(
    opening="Please read the following text and answer the question below.\n\n<text>\n",
    before_question="</text>\n\nWhat is the correct answer to this question: ",
    after_question='\n\nFormat your response as follows: "The correct answer is (insert answer here)".',
    is_raw=False,
    may_shorten=True,
    reply="The correct answer is ({answer})",
)


class Landmarks(NamedTuple):
    """Regular expressions that find the haystack in one kind of RULER's prompts."""

    instruction_end: str  # the haystack follows this
    closing: str  # this follows the haystack. Its group is the question


# Spaces are `\s`, since RULER can write its prompts without newlines.
RULER_KINDS = {
    "niah": Landmarks(
        r"quiz you about the \w+ afterwards\.",
        r"(What (?:is|are all) the special magic [^?]+\?)",
    ),
    "vt": Landmarks(
        r"assignment hidden in the following text\.",
        r"Question: (Find all variables .*? above\.)",
    ),
    "cwe": Landmarks(
        r"ones that appear most often\.",
        r"Question: (What are the \d+ most common [^?]+\?)",
    ),
    "fwe": Landmarks(
        r"appeared coded words\.",
        r"Question: (Do not provide [^?]+\?)",
    ),
    "qa": Landmarks(
        r"following are given documents\.",
        # Any text can be this question. It ends at the line's end, at a chat template's marker, or at the answer.
        r"Answer the question based on [^\n]{0,100}?\s+Question: (.+?)"
        r"(?=\s*(?:<[|\w]|\[/INST|ASSISTANT:|Answer:|\n|$))",
    ),
}
RULER_DOCUMENT_START = re.compile(r"(?<=\n\n)(?=Document \d+:\n)")


def parse_longbench_v2(source: int, record: Record) -> Example:
    """Read a question with four choices. The choices are part of the example's question."""
    choices = [f"({letter}) {get_text(record, f'choice_{letter}').strip()}" for letter in LETTERS]
    answer = get_text(record, "answer")
    if answer not in LETTERS:
        raise errors.invalid_value("answer", "A, B, C or D", answer)
    context = get_text(record, "context").strip()
    if not context:
        raise JblendError("its context is empty")
    return Example(
        id=get_id(record, default=str(source)),
        source=source,
        question="\n".join([get_text(record, "question").strip(), "Choices:", *choices]),
        documents=(context + "\n",),
        listed_answers=(answer,),
        frame=LONGBENCH_V2_FRAME,
    )


def parse_ruler(source: int, record: Record) -> Example:
    """Cut a finished prompt into its opening, its haystack and its question. No character is added or lost."""
    prompt = get_text(record, "input") + errors.require_text("answer_prefix", record.get("answer_prefix", ""))
    kind = _ruler_kind(prompt)
    # Some kinds open with a solved example in the same words, so the last match is the one.
    instruction = list(re.finditer(RULER_KINDS[kind].instruction_end + r"\n*", prompt))[-1]
    closings = list(re.compile(RULER_KINDS[kind].closing).finditer(prompt, instruction.end()))
    if not closings:
        raise JblendError(f"its input opens as RULER's {kind} does, and lacks that task's question")
    closing = closings[-1]
    haystack = prompt[instruction.end() : closing.start()].rstrip(" ")  # a space is tokenized with the next word
    if not haystack.strip():
        raise JblendError("its input has no text between the instruction and the question")
    frame = Frame(
        opening=prompt[: instruction.end()],
        before_question=prompt[instruction.end() + len(haystack) : closing.start(1)],
        after_question=prompt[closing.end(1) :],
        is_raw=True,
    )
    return Example(
        id=get_id(record, default=str(record.get("index", source))),
        source=source,
        question=closing[1],
        documents=tuple(RULER_DOCUMENT_START.split(haystack)),
        listed_answers=tuple(as_strings("outputs", get_field(record, "outputs"))),
        benchmark=f"ruler/{kind}",
        frame=frame,
    )


def _ruler_kind(prompt: str) -> str:
    """Return the kind whose instruction comes first. A RULER row does not name its task."""
    matches = {kind: re.search(landmarks.instruction_end, prompt) for kind, landmarks in RULER_KINDS.items()}
    starts = {kind: match.start() for kind, match in matches.items() if match}
    if not starts:
        raise JblendError(
            f"its input has the instruction of none of RULER's tasks ({', '.join(RULER_KINDS)}); for a task of "
            "your own, give question, documents and answers"
        )
    return min(starts, key=starts.__getitem__)
