"""Read examples from records in the forms that benchmarks publish. docs/tasks.md lists them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation.tasks.example import DEFAULT_CHUNKS, Example
from jblend.evaluation.tasks.long_context import parse_longbench_v2, parse_ruler
from jblend.evaluation.tasks.records import (
    LocatedRecords,
    Record,
    as_strings,
    file_records,
    get_field,
    get_id,
    get_list,
    get_text,
    require_object,
    row_records,
)
from jblend.host import files
from jblend.text.document import titled

LONGBENCH_HEADING = re.compile(r"^[ \t]*(?:Passage \d+:\s*|文章\d+\n)", re.MULTILINE)
ROWS = "rows"  # what messages call data in memory

SquadTable = dict[str, dict[str, list[Record]]]  # questions, by their article's title and then by their passage


def read_examples(path: Path, form: str | None, whole_article: bool, encoding: str | None = None) -> list[Example]:
    """Read a JSON, JSON Lines or Parquet file. Without `form`, the first record's fields decide which it has."""
    return _parse_records(str(path), file_records(path, encoding), form, whole_article)


def parse_rows(rows: Iterable[Any], form: str | None, whole_article: bool) -> list[Example]:
    """Read dicts in memory, as `read_examples` reads the records of a file."""
    return _parse_records(ROWS, row_records(rows), form, whole_article)


def _parse_records(origin: str, records: LocatedRecords, form: str | None, whole_article: bool) -> list[Example]:
    examples: list[Example] = []
    squad_table: SquadTable = {}
    for source, (where, record) in enumerate(records):
        with errors.prefixed(f"{origin}, {where}"):
            require_object("it", record)
            form = form or _detect_form(record)
            if form == "squad" and "context" in record and "paragraphs" not in record:
                _add_squad_row(squad_table, record)
            elif form == "squad":
                examples += _parse_squad(source, record, whole_article)
            elif not (form == "musique" and record.get("answerable") is False):
                example = QUESTION_PARSERS[form](source, record)
                examples.append(replace(example, benchmark=example.benchmark or form))
    if examples and squad_table:
        raise JblendError(f"{origin} mixes SQuAD's articles with rows of one question; keep them apart")
    for source, questions_by_passage in enumerate(squad_table.values()):
        paragraphs = [{"context": passage, "qas": questions} for passage, questions in questions_by_passage.items()]
        examples += _parse_squad(source, {"paragraphs": paragraphs}, whole_article)

    if not examples:
        raise JblendError(f"{origin} holds no questions")
    if whole_article and form != "squad":
        raise JblendError(f"whole_article needs data in SQuAD's form, which {origin} is not")
    return examples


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
    if "documents" in record:
        return "plain"
    if "choice_A" in record:
        return "longbench_v2"
    if "input" in record and "outputs" in record:
        return "ruler"
    if "context" in record and isinstance(record.get("answers"), dict):
        return "squad"
    field_names = ", ".join(name[:30] for name in list(record)[:10])
    raise JblendError(
        f"its fields ({field_names}) fit no form: the plain one has question, documents and answers; SQuAD has "
        "paragraphs; MuSiQue, question and paragraphs; HotpotQA and 2WikiMultihopQA, question and a list as context; "
        "CacheBlend and lost-in-the-middle, question and ctxs; LongBench and QCFuse, input and context; LongBench v2, "
        "choice_A; RULER, input and outputs"
    )


def _parse_plain(source: int, record: Record) -> Example:
    """Read `question`, `documents` and `answers`. A document is a text, or an object with `text` and a `title`."""
    given = get_field(record, "documents")
    documents = [
        _with_title(document.get("title"), get_text(document, "text"))
        if isinstance(document, dict)
        else errors.require_text("each of documents", document)
        for document in (given if isinstance(given, list) else [given])
    ]
    get_field(record, "answers")  # which the benchmarks' unlabelled splits may lack, and this form may not
    marked = map(files.whole_float_as_int, get_list(record, "gold")) if "gold" in record else []
    gold = frozenset(errors.require_int("each of gold", index, most=len(documents) - 1) for index in marked)
    return _make_example(source, record, documents, question_field="question", answers_field="answers", gold=gold)


def _add_squad_row(table: SquadTable, row: Record) -> None:
    """File a question of the hub's copy of SQuAD, which has a row for each, under its article and its passage."""
    passage = get_text(row, "context")
    if not passage.strip():
        raise JblendError("its context is empty")
    answers = as_strings("answers", get_list(get_field(row, "answers"), "text"))
    question = {
        "question": get_text(row, "question"),
        "answers": [{"text": answer} for answer in answers],
        "is_impossible": not answers,
    }
    if "id" in row:
        question["id"] = get_id(row, default="")
    title = errors.require_text("title", row.get("title", passage))
    table.setdefault(title, {}).setdefault(passage, []).append(question)


def _parse_squad(source: int, article: Record, whole_article: bool) -> Iterator[Example]:
    """Yield an article's questions, each with its own passage, or with all of the article's if `whole_article`."""
    paragraphs = get_list(article, "paragraphs")
    passages = tuple(get_text(paragraph, "context") for paragraph in paragraphs)
    if not all(map(str.strip, passages)):
        raise JblendError("a paragraph's context is empty")
    for index, paragraph in enumerate(paragraphs):
        for number, record in enumerate(get_list(paragraph, "qas")):
            question = get_text(record, "question")
            answer_records = get_list(record, "answers") if "answers" in record else []
            answers = tuple(get_text(answer, "text") for answer in answer_records)
            if record.get("is_impossible"):  # SQuAD 2.0's questions without an answer have nothing to score
                continue
            yield Example(
                id=get_id(record, default=f"{source}.{index}.{number}"),
                source=source,
                question=question,
                documents=passages if whole_article else (passages[index],),
                listed_answers=answers,
                gold=frozenset([index if whole_article else 0]),
                default_chunks=None if whole_article else DEFAULT_CHUNKS,
            )


def _parse_hotpotqa(source: int, record: Record) -> Example:
    context = _get_title_pairs(record, "context", "sentences")
    passages = [(title, as_strings("the sentences", sentences)) for title, sentences in context]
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
    paragraphs = [require_object("a paragraph", paragraph) for paragraph in get_list(record, "paragraphs")]
    documents = [_with_title(each.get("title"), get_text(each, "paragraph_text")) for each in paragraphs]
    gold = frozenset(index for index, paragraph in enumerate(paragraphs) if paragraph.get("is_supporting"))
    example = _make_example(source, record, documents, question_field="question", answers_field="answer", gold=gold)
    aliases = as_strings("answer_aliases", record.get("answer_aliases", []))
    return replace(example, listed_answers=(*example.listed_answers, *aliases))


def _parse_ctxs(source: int, record: Record) -> Example:
    """Read CacheBlend's form, or that of lost-in-the-middle, which also marks its gold passage."""
    passages = [require_object("a passage", passage) for passage in get_list(record, "ctxs")]
    documents = [_with_title(passage.get("title"), get_text(passage, "text")) for passage in passages]
    gold = frozenset(index for index, passage in enumerate(passages) if passage.get("isgold"))
    return _make_example(source, record, documents, question_field="question", answers_field="answers", gold=gold)


def _parse_longbench(source: int, record: Record) -> Example:
    documents = LONGBENCH_HEADING.split(get_text(record, "context"))
    example = _make_example(source, record, documents, question_field="input", answers_field="answers")
    dataset = str(record.get("dataset")).removesuffix("_e")  # LongBench-E has the same tasks, at even lengths
    classes = tuple(as_strings("all_classes", record.get("all_classes") or []))
    return replace(example, benchmark=f"longbench/{dataset}", classes=classes)


def _parse_qcfuse(source: int, record: Record) -> Example:
    documents = as_strings("context", get_list(record, "context"))
    return _make_example(source, record, documents, question_field="input", answers_field="answers")


# The forms in which a record is one question.
QUESTION_PARSERS: dict[str, Callable[[int, Record], Example]] = {
    "plain": _parse_plain,
    "hotpotqa": _parse_hotpotqa,
    "2wikimultihopqa": _parse_hotpotqa,
    "musique": _parse_musique,
    "longbench": _parse_longbench,
    "longbench_v2": parse_longbench_v2,
    "ruler": parse_ruler,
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
    example = Example(
        id=get_id(record, default=str(source)),
        source=source,
        question=get_text(record, question_field),
        documents=tuple(documents),
        listed_answers=tuple(as_strings(answers_field, record.get(answers_field, []))),
    )
    return replace(example, gold=gold) if gold else example.with_gold_from_answers()


def _get_title_pairs(record: Record, name: str, value_name: str) -> list[Any]:
    """Return a HotpotQA field as (title, value) pairs. The original has those, and the hub's copy has two columns."""
    field = get_field(record, name)
    if isinstance(field, dict):
        titles = get_list(field, "title")
        values = get_list(field, value_name)
        if len(titles) != len(values):
            raise JblendError(f"{name} has {len(titles)} titles and {len(values)} of {value_name}")
        return list(zip(titles, values, strict=True))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in get_list(record, name)):
        raise errors.invalid_value(name, f"a list of [title, {value_name}]", field)
    return field


def _with_title(title: Any, text: str) -> str:
    return titled(errors.require_text("a title", title), text) if title else text
