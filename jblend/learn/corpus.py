"""Read unlabelled passages, for calibration and training."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.tasks.task import Task
from jblend.host import files
from jblend.text import sample

MIN_PASSAGES = 8
MIN_HELD_OUT_PASSAGES = 3
MIN_PASSAGE_CHARACTERS = 200
MAX_PASSAGE_CHARACTERS = 2000
MAX_QUESTION_CHARACTERS = 300
BLANK_LINE = re.compile(r"\n\s*\n")


@dataclass(frozen=True)
class Passage:
    """A paragraph, and any questions that came with it. Those of one `source` are parts of one text, in its order."""

    text: str
    source: int
    questions: tuple[str, ...] = ()
    file: int = 0  # a context's passages are of one file


class _Origin(NamedTuple):
    """Where a passage was read."""

    file: Path | None = None
    source: object = None  # such as an article of that file


def read_passages(paths: Sequence[Path], part: Sequence[float], encoding: str | None = None) -> list[Passage]:
    """Read the share of each file from `part[0]` to `part[1]`, or the sample documents if there are no files.

    Task files give their questions, and never their answers. Other files are text, and are split at blank lines.
    """
    questions_by_passage: dict[tuple[str, _Origin], list[str]] = defaultdict(list)  # by text and origin
    for path in paths:
        if files.format_suffix(path) in (".json", ".jsonl", ".parquet"):
            for example in Task.parse(path, {"file": str(path), "part": part, "encoding": encoding}).file_examples:
                for index, document in enumerate(example.documents):
                    questions = questions_by_passage[document, _Origin(path, example.source)]  # this also enters it
                    if index in example.gold or not example.gold:
                        questions.append(example.question[:MAX_QUESTION_CHARACTERS])
        else:
            paragraphs = BLANK_LINE.split(files.read_text(path, encoding=encoding))
            start, stop = (round(share * len(paragraphs)) for share in part)
            for paragraph in paragraphs[start:stop]:
                questions_by_passage.setdefault((paragraph, _Origin(path)), [])
    if not paths:  # every three sample documents count as one source
        questions_by_passage = {(text, _Origin(None, at // 3)): [] for at, text in enumerate(sample.documents())}
    return _usable_passages(questions_by_passage)


def passages_of(texts: Sequence[Any]) -> list[Passage]:
    """Return the passages of texts in memory, which count as parts of one source.

    A string is split at blank lines. A dict is one passage, as `text`, and may have its `questions`.
    """
    questions_by_passage: dict[tuple[str, _Origin], list[str]] = defaultdict(list)
    for index, given in enumerate(texts):
        with errors.prefixed(f"text {index}"):
            if isinstance(given, Mapping):
                errors.require_known("field", given, ("text", "questions"))
                questions = questions_by_passage[errors.require_text("text", given.get("text")), _Origin()]
                for question in errors.require_list("questions", given.get("questions", ()), "strings"):
                    questions.append(errors.require_text("a question", question)[:MAX_QUESTION_CHARACTERS])
            else:
                for paragraph in BLANK_LINE.split(files.unix_line_ends(errors.require_text("it", given))):
                    questions_by_passage.setdefault((paragraph, _Origin()), [])
    return _usable_passages(questions_by_passage)


def _usable_passages(questions_by_passage: Mapping[tuple[str, _Origin], list[str]]) -> list[Passage]:
    """Drop passages that are short or repeated, and cut long ones. The keys are (text, origin)."""
    source_numbers: dict[object, int] = {}
    file_numbers: dict[object, int] = {}
    passages: dict[str, Passage] = {}
    for (text, origin), questions in questions_by_passage.items():
        if len(text.strip()) >= MIN_PASSAGE_CHARACTERS:
            source_number = source_numbers.setdefault(origin, len(source_numbers))
            file_number = file_numbers.setdefault(origin.file, len(file_numbers))
            passages[text] = Passage(text[:MAX_PASSAGE_CHARACTERS], source_number, tuple(questions), file_number)
    if len(passages) < MIN_PASSAGES:
        raise JblendError(
            f"learning needs {MIN_PASSAGES} different passages of at least {MIN_PASSAGE_CHARACTERS} characters, "
            f"with blank lines between them, and found {len(passages)}"
        )
    return _with_small_files_joined(list(passages.values()))


def _with_small_files_joined(passages: list[Passage]) -> list[Passage]:
    """Count the files that have too few passages as one. If that is still too few, they go with the largest file."""
    sizes = Counter(passage.file for passage in passages)
    small = [file for file, size in sizes.items() if size < MIN_PASSAGES]
    are_enough = sum(sizes[file] for file in small) >= MIN_PASSAGES
    joined = small[0] if are_enough else max(sizes, key=sizes.__getitem__)
    return [replace(passage, file=joined) if passage.file in small else passage for passage in passages]


def split_held_out(passages: list[Passage]) -> tuple[list[Passage], list[Passage]]:
    """Return the passages to learn from, and the last quarter of each file."""
    by_file = defaultdict(list)
    for passage in passages:
        by_file[passage.file].append(passage)
    learning: list[Passage] = []
    held_out: list[Passage] = []
    for group in by_file.values():
        cut = len(group) - max(len(group) // 4, MIN_HELD_OUT_PASSAGES)
        source_start = [passage.source for passage in group].index(group[cut].source)
        if source_start >= cut * 3 // 4:  # near enough to keep the source whole
            cut = source_start
        learning += group[:cut]
        held_out += group[cut:]
    return learning, held_out
