"""Read examples from files in the forms that benchmarks publish. docs/evaluation.md lists them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.tasks.example import DEFAULT_CHUNKS, Example
from jblend.host import files
from jblend.text.prompt import titled

MAX_FILE_BYTES = 2**30
LONGBENCH_HEADING = re.compile(r"^[ \t]*(?:Passage \d+:\s*|文章\d+\n)", re.MULTILINE)
Record = dict[str, Any]  # one object of a file: an article of SQuAD, or one question of the other forms


def read_examples(path: Path, form: str | None, whole_article: bool, encoding: str | None = None) -> list[Example]:
    """Read a JSON or JSON Lines file. Without `form`, the first record's fields decide which it has."""
    examples: list[Example] = []
    for source, (where, record) in enumerate(_read_records(path, encoding)):
        with errors.prefixed(f"{path}, {where}"):
            form = form or _detect_form(_require_object("it", record))
            if form == "squad":
                examples += _parse_squad(source, record, whole_article)
            elif not (form == "musique" and _require_object("it", record).get("answerable") is False):
                example = QUESTION_PARSERS[form](source, record)
                examples.append(replace(example, benchmark=example.benchmark or form))
    if whole_article and form != "squad":
        raise JblendError(f"whole_article needs a file in SQuAD's form, which {path} is not")
    if not examples:
        raise JblendError(f"{path} holds no questions")
    return examples


def _read_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield where each record is, for messages, and the record. Records are lines, a list, or a list under "data"."""
    for line_number, value in files.read_values(path, MAX_FILE_BYTES, encoding):
        if isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        if isinstance(value, list):
            yield from ((f"item {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line_number}", value


def _detect_form(record: Record) -> str:
    if "paragraphs" in record:
        return "musique" if "question" in record else "squad"
    if "ctxs" in record:
        passages = record["ctxs"] if isinstance(record["ctxs"], list) else []
        marks_gold = any(isinstance(passage, dict) and "isgold" in passage for passage in passages)
        return "lost_in_the_middle" if marks_gold else "cacheblend"
    if "input" in record and "context" in record:
        return "longbench" if isinstance(record["context"], str) else "qcfuse"
    if "question" in record and isinstance(record.get("context"), list | dict):
        return "2wikimultihopqa" if "evidences" in record else "hotpotqa"
    field_names = ", ".join(name[:30] for name in list(record)[:10])
    raise JblendError(
        f"its fields ({field_names}) fit no form: SQuAD has paragraphs; MuSiQue, question and paragraphs; HotpotQA "
        "and 2WikiMultihopQA, question and context; CacheBlend and lost-in-the-middle, question and ctxs; LongBench "
        "and QCFuse, input and context"
    )


def _parse_squad(source: int, article: Record, whole_article: bool) -> Iterator[Example]:
    """Yield an article's questions, each with its own passage, or with all of the article's if `whole_article`."""
    paragraphs = _get_list(article, "paragraphs")
    passages = tuple(_get_text(paragraph, "context") for paragraph in paragraphs)
    if not all(map(str.strip, passages)):
        raise JblendError("a paragraph's context is empty")
    for index, paragraph in enumerate(paragraphs):
        for number, record in enumerate(_get_list(paragraph, "qas")):
            question = _get_text(record, "question")
            answer_records = _get_list(record, "answers") if "answers" in record else []
            answers = tuple(_get_text(answer, "text") for answer in answer_records)
            if record.get("is_impossible"):  # SQuAD 2.0's questions without an answer have nothing to score
                continue
            yield Example(
                id=_get_id(record, default=f"{source}.{index}.{number}"),
                source=source,
                question=question,
                documents=passages if whole_article else (passages[index],),
                answers=answers,
                gold=frozenset([index if whole_article else 0]),
                default_chunks=None if whole_article else DEFAULT_CHUNKS,
            )


def _parse_hotpotqa(source: int, record: Record) -> Example:
    context = _get_title_pairs(record, "context", "sentences")
    passages = [(title, _as_strings("the sentences", sentences)) for title, sentences in context]
    # HotpotQA's sentences bring their own spaces. Those of 2WikiMultihopQA, which has the same fields, do not.
    has_spaces = any(sentence != sentence.strip() for _, sentences in passages for sentence in sentences)
    separator = "" if has_spaces and "evidences" not in record else " "
    documents = [_with_title(title, separator.join(sentences)) for title, sentences in passages]
    gold_titles = []
    if "supporting_facts" in record:
        gold_titles = [title for title, _ in _get_title_pairs(record, "supporting_facts", "sent_id")]
    gold = frozenset(index for index, (title, _) in enumerate(context) if title in gold_titles)
    return _make_example(source, record, documents, question_field="question", answers_field="answer", gold=gold)


def _parse_musique(source: int, record: Record) -> Example:
    paragraphs = [_require_object("a paragraph", paragraph) for paragraph in _get_list(record, "paragraphs")]
    documents = [_with_title(each.get("title"), _get_text(each, "paragraph_text")) for each in paragraphs]
    gold = frozenset(index for index, paragraph in enumerate(paragraphs) if paragraph.get("is_supporting"))
    example = _make_example(source, record, documents, question_field="question", answers_field="answer", gold=gold)
    return replace(
        example, answers=(*example.answers, *_as_strings("answer_aliases", record.get("answer_aliases", [])))
    )


def _parse_ctxs(source: int, record: Record) -> Example:
    """Read CacheBlend's form, or that of lost-in-the-middle, which also marks its gold passage."""
    passages = [_require_object("a passage", passage) for passage in _get_list(record, "ctxs")]
    documents = [_with_title(passage.get("title"), _get_text(passage, "text")) for passage in passages]
    gold = frozenset(index for index, passage in enumerate(passages) if passage.get("isgold"))
    return _make_example(source, record, documents, question_field="question", answers_field="answers", gold=gold)


def _parse_longbench(source: int, record: Record) -> Example:
    documents = LONGBENCH_HEADING.split(_get_text(record, "context"))
    example = _make_example(source, record, documents, question_field="input", answers_field="answers")
    dataset = str(record.get("dataset")).removesuffix("_e")  # LongBench-E has the same tasks, at even lengths
    classes = tuple(_as_strings("all_classes", record.get("all_classes") or []))
    return replace(example, benchmark=f"longbench/{dataset}", classes=classes)


def _parse_qcfuse(source: int, record: Record) -> Example:
    documents = _as_strings("context", _get_list(record, "context"))
    return _make_example(source, record, documents, question_field="input", answers_field="answers")


# The forms in which a record is one question.
QUESTION_PARSERS: dict[str, Callable[[int, Record], Example]] = {
    "hotpotqa": _parse_hotpotqa,
    "2wikimultihopqa": _parse_hotpotqa,
    "musique": _parse_musique,
    "longbench": _parse_longbench,
    "cacheblend": _parse_ctxs,
    "lost_in_the_middle": _parse_ctxs,
    "qcfuse": _parse_qcfuse,
}
FORMS = ("squad", *QUESTION_PARSERS)


def _make_example(
    source: int,
    record: Record,
    documents: list[str],
    question_field: str,
    answers_field: str,
    gold: frozenset[int] | None = None,
) -> Example:
    """Read the question and the answers. Without `gold`, the gold documents are the first to hold each answer."""
    if not any(document.strip() for document in documents):
        raise JblendError("it has no documents")
    answers = _as_strings(answers_field, record.get(answers_field, []))
    if not gold:
        lowered = [document.lower() for document in documents]
        wanted = [answer.lower() for answer in answers if answer.strip()]  # any document holds a blank one
        holders = ([index for index, text in enumerate(lowered) if answer in text] for answer in wanted)
        gold = frozenset(indices[0] for indices in holders if indices)
    id = _get_id(record, default=str(source))
    return Example(id, source, _get_text(record, question_field), tuple(documents), tuple(answers), gold)


def _get_title_pairs(record: Record, name: str, value_name: str) -> list[Any]:
    """Return a HotpotQA field as (title, value) pairs. The original has those, and the hub's copy has two columns."""
    field = _get(record, name)
    if isinstance(field, dict):
        titles = _get_list(field, "title")
        values = _get_list(field, value_name)
        if len(titles) != len(values):
            raise JblendError(f"{name} has {len(titles)} titles and {len(values)} of {value_name}")
        return list(zip(titles, values, strict=True))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in _get_list(record, name)):
        raise errors.invalid_value(name, f"a list of [title, {value_name}]", field)
    return field


def _with_title(title: Any, text: str) -> str:
    return titled(errors.require_text("a title", title), text) if title else text


def _as_strings(name: str, value: Any) -> list[str]:
    """Flatten a string or a number, a list of them, or a list of such lists, as some of CacheBlend's answers are."""
    groups = value if isinstance(value, list) else [value]
    items = []
    for group in groups:
        items += group if isinstance(group, list) else [group]
    return [errors.require_text(f"each of {name}", str(item) if type(item) in (int, float) else item) for item in items]


def _require_object(name: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise errors.invalid_value(name, "a JSON object", value)
    return value


def _get(record: Any, name: str) -> Any:
    if name not in _require_object(f"what holds {name}", record):
        raise JblendError(f"{name} is missing")
    return record[name]


def _get_id(record: Record, default: str) -> str:
    return errors.require_text("the id", str(record.get("_id", record.get("id", default))))


def _get_text(record: Any, name: str) -> str:
    return errors.require_text(name, _get(record, name))


def _get_list(record: Any, name: str) -> list[Any]:
    value = _get(record, name)
    if not isinstance(value, list):
        raise errors.invalid_value(name, "a list", value)
    return value
