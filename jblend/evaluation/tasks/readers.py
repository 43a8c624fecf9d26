"""Read the file forms of SQuAD, HotpotQA, LongBench, CacheBlend and QCFuse."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.tasks.example import CHUNKS, Example
from jblend.host import files
from jblend.text.prompt import titled

LARGEST_FILE = 2**30
PASSAGE = re.compile(r"^Passage \d+:\s*", re.MULTILINE)
Row = dict[str, Any]


def read_examples(path: Path, form: str | None, whole_article: bool) -> list[Example]:
    """One JSON value or JSON Lines. Without `form`, the first row's fields decide."""
    examples: list[Example] = []
    for source, (where, row) in enumerate(_rows(path)):
        with errors.prefixed(f"{path}, {where}"):
            form = form or _form_of(_table("it", row))
            if form == "squad":
                examples += _squad(source, row, whole_article)
            else:
                examples.append(ROWS[form](source, row))
    if whole_article and form != "squad":
        raise JblendError(f"whole_article needs a file in SQuAD's form, which {path} is not")
    if not examples:
        raise JblendError(f"{path} holds no questions")
    return examples


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    for line, value in files.read_values(path, LARGEST_FILE):
        rows = value["data"] if isinstance(value, dict) and isinstance(value.get("data"), list) else value
        if isinstance(rows, list):
            yield from ((f"item {index}", row) for index, row in enumerate(rows, 1))
        else:
            yield f"line {line}", rows


def _form_of(row: Row) -> str:
    if "paragraphs" in row:
        return "squad"
    if "ctxs" in row:
        return "cacheblend"
    if "input" in row and "context" in row:
        return "longbench" if isinstance(row["context"], str) else "qcfuse"
    if "question" in row and isinstance(row.get("context"), list | dict):
        return "hotpotqa"
    raise JblendError(
        f"its fields ({', '.join(name[:30] for name in list(row)[:10])}) fit no form: SQuAD has paragraphs; HotpotQA, "
        "question and context; CacheBlend, question and ctxs; LongBench and QCFuse, input and context"
    )


def _squad(source: int, article: Row, whole_article: bool) -> Iterator[Example]:
    paragraphs = _list(article, "paragraphs")
    passages = tuple(_text(each, "context") for each in paragraphs)
    if not all(map(str.strip, passages)):
        raise JblendError("a paragraph's context is empty")
    for index, paragraph in enumerate(paragraphs):
        documents, gold = (passages, index) if whole_article else ((passages[index],), 0)
        for number, asked in enumerate(_list(paragraph, "qas")):
            question = _text(asked, "question")
            answers = tuple(_text(each, "text") for each in _list(asked, "answers")) if "answers" in asked else ()
            if not asked.get("is_impossible"):  # SQuAD 2.0's questions without an answer have nothing to score
                id, chunks = _id(asked, f"{source}.{index}.{number}"), None if whole_article else CHUNKS
                yield Example(id, source, question, documents, answers, frozenset([gold]), chunks)


def _hotpotqa(source: int, row: Row) -> Example:
    """The original pairs, or the columns of the hub's copy."""

    def pairs(name: str, second: str) -> list[Any]:
        given = _field(row, name)
        if isinstance(given, dict):
            columns = _list(given, "title"), _list(given, second)
            if len(columns[0]) != len(columns[1]):
                raise JblendError(f"{name} has {len(columns[0])} titles and {len(columns[1])} of {second}")
            return list(zip(*columns, strict=True))
        if not all(isinstance(each, list) and len(each) == 2 for each in _list(row, name)):
            raise errors.invalid_value(name, f"a list of [title, {second}]", given)
        return given

    context = pairs("context", "sentences")
    documents = [_titled(title, "".join(_strings("the sentences", sentences))) for title, sentences in context]
    needed = [title for title, _ in pairs("supporting_facts", "sent_id")] if "supporting_facts" in row else []
    gold = frozenset(index for index, (title, _) in enumerate(context) if title in needed)
    return _example(source, row, "question", documents, "answer", gold)


def _cacheblend(source: int, row: Row) -> Example:
    documents = [
        _titled(_table("a passage", each).get("title") or "", _text(each, "text")) for each in _list(row, "ctxs")
    ]
    return _example(source, row, "question", documents, "answers")


def _longbench(source: int, row: Row) -> Example:
    return _example(source, row, "input", PASSAGE.split(_text(row, "context")), "answers")


def _qcfuse(source: int, row: Row) -> Example:
    return _example(source, row, "input", _strings("context", _list(row, "context")), "answers")


ROWS: dict[str, Callable[[int, Row], Example]] = {
    "hotpotqa": _hotpotqa,
    "longbench": _longbench,
    "cacheblend": _cacheblend,
    "qcfuse": _qcfuse,
}
FORMS = ("squad", *ROWS)


def _example(
    source: int, row: Row, question: str, documents: list[str], answers: str, gold: frozenset[int] | None = None
) -> Example:
    """Where the file does not say which documents are gold, they are the first to hold each answer."""
    if not any(each.strip() for each in documents):
        raise JblendError("it has no documents")
    given = _strings(answers, row.get(answers, []))
    if not gold:
        lower = [each.lower() for each in documents]
        holding = ([index for index, text in enumerate(lower) if answer.lower() in text] for answer in given)
        gold = frozenset(each[0] for each in holding if each)
    return Example(_id(row, str(source)), source, _text(row, question), tuple(documents), tuple(given), gold)


def _id(row: Row, otherwise: str) -> str:
    return errors.require_text("the id", str(row.get("_id", row.get("id", otherwise))))


def _titled(title: Any, text: str) -> str:
    return titled(errors.require_text("a title", title), text) if title else text


def _strings(name: str, value: Any) -> list[str]:
    """One string or number, a list of them, or a list of such lists, as some of CacheBlend's answers are."""
    rows = value if isinstance(value, list) else [value]
    flat = [each for row in rows for each in (row if isinstance(row, list) else [row])]
    return [errors.require_text(f"each of {name}", str(each) if type(each) in (int, float) else each) for each in flat]


def _table(name: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise errors.invalid_value(name, "a JSON object", value)
    return value


def _field(row: Any, name: str) -> Any:
    if name not in _table(f"what holds {name}", row):
        raise JblendError(f"{name} is missing")
    return row[name]


def _text(row: Any, name: str) -> str:
    return errors.require_text(name, _field(row, name))


def _list(row: Any, name: str) -> list[Any]:
    if not isinstance(value := _field(row, name), list):
        raise errors.invalid_value(name, "a list", value)
    return value
