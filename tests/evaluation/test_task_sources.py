"""Tasks from rows in memory and from Parquet, the plain form, long answers, and the question's span."""

import gzip
import json
import sys
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jblend import JblendError
from jblend.diagnostics.speed import Workload
from jblend.evaluation import evaluate
from jblend.evaluation.configuration import read_sweep
from jblend.evaluation.tasks.answers import warn_of_cut_answers
from jblend.text import sample
from tests import tiny

FERRY = {"question": "When?", "documents": ["It is red.", "It leaves at noon."], "answers": ["noon"]}
BAKERY = {"id": "b", "question": "Où?", "documents": ["Café", "No."], "answers": ["here"], "gold": [1]}
SUMMARY = 'The council said "no" to the bridge' + ", and then to the tunnel" * 5


def task(**table):
    return read_sweep({"models": ["any"], "tasks": [table]}).tasks[0]


def sweep(folder, **table):
    engine = {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"}
    settings = {"engine": engine, "preambles": ["none"], "selectors": ["prophetkv"], "timed": 0}
    return {"models": [str(folder)], "tasks": [table]} | settings


def in_parquet(path):
    pq.write_table(pa.Table.from_pylist([dict.fromkeys(BAKERY) | FERRY, BAKERY]), path, row_group_size=1)
    return {"file": path}


def in_gzip(path):
    path.write_bytes(gzip.compress(f"{json.dumps(FERRY)}\n{json.dumps(BAKERY)}".encode()))
    return {"file": path}


def as_pandas_gives(row):
    return {"id": np.nan} | {name: np.array(each) if isinstance(each, list) else each for name, each in row.items()}


SOURCES = {
    "a generator of rows": lambda folder: {"rows": (row for row in (FERRY, BAKERY))},
    "arrays and NaN": lambda folder: {"rows": [as_pandas_gives(FERRY), as_pandas_gives(BAKERY)]},
    "Parquet": lambda folder: in_parquet(folder / "a.v1.PARQUET"),
    "gzip": lambda folder: in_gzip(folder / "a.jsonl.gz"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_examples_and_settings(tmp_path, source):
    read = task(**SOURCES[source](tmp_path))
    assert [(each.id, each.question, each.documents, each.answers, each.gold) for each in read.file_examples] == [
        ("0", "When?", ("It is red.", "It leaves at noon."), ("noon",), {1}),
        ("b", "Où?", ("Café", "No."), ("here",), {1}),
    ]
    assert read.settings() == task(rows=[FERRY, BAKERY]).settings()


def test_the_plain_form_takes_titles_and_single_values():
    titled = FERRY | {"documents": [{"title": "Ferry", "text": "Red."}, {"text": "Old."}], "answers": 1972}
    first, second = task(rows=[titled, FERRY | {"documents": "One text."}]).file_examples
    assert (first.documents, first.answers, second.documents) == (("Ferry\nRed.", "Old."), ("1972",), ("One text.",))


def test_the_hubs_squad_is_grouped_into_articles():
    def row(id, title, context, *answers):
        return {"id": id, "title": title, "context": context, "question": "?", "answers": {"text": list(answers)}}

    rows = [row("a", "X", "x1", "1"), row("b", "Y", "y1", "2"), row("c", "X", "x2", "3", "4"), row("d", "X", "x2")]
    examples = task(rows=rows, whole_article=True).file_examples
    assert [(each.id, each.source, each.documents, each.answers, each.gold) for each in examples] == [
        ("a", 0, ("x1", "x2"), ("1",), {0}),
        ("c", 0, ("x1", "x2"), ("3", "4"), {1}),
        ("b", 1, ("y1",), ("2",), {0}),
    ]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"rows": []}, "rows holds no questions"),
        ({"rows": FERRY}, "rows must be a list of dicts"),
        ({"rows": type("DataFrame", (), {"iterrows": None})()}, "give df.to_dict"),
        ({"rows": [FERRY, "text"]}, "rows, row 2: it must be a JSON object"),
        ({"rows": [FERRY, FERRY | {"answers": np.nan}]}, "row 2: answers is missing"),
        ({"rows": [FERRY | {"answers": [np.nan]}]}, "each of answers must be a string, not None"),
        ({"rows": [FERRY | {"answers": [" "]}]}, "the question 0 of rows has no answer"),
        ({"rows": [FERRY | {"documents": [3]}]}, "each of documents must be a string"),
        ({"rows": [FERRY | {"gold": [2.0]}]}, "each of gold must be at most 1"),
        ({"rows": [FERRY], "file": "a.json"}, "either a file, rows or a generator"),
        ({"rows": [FERRY], "encoding": "cp1252"}, "encoding has no meaning for rows"),
        ({"rows": [FERRY], "chunk_tokens": 9, "max_chunk_tokens": 9}, "either chunk_tokens"),
        ({"rows": [FERRY], "answer_style": "summary"}, "the choices are short, long"),
        ({"file": "absent.parquet"}, "cannot read absent.parquet"),
    ],
)
def test_bad_rows_name_their_cause(table, cause):
    with pytest.raises(JblendError, match=cause):
        task(**table)


def test_a_damaged_parquet_file_and_a_missing_pyarrow_are_named(tmp_path, monkeypatch):
    path = in_parquet(tmp_path / "a.parquet")["file"]
    whole = path.read_bytes()
    for damaged in (b"", whole[:-20], whole[:4] + bytes(200) + whole[204:]):
        path.write_bytes(damaged)
        with pytest.raises(JblendError, match=r"a\.parquet is not a readable Parquet file"):
            task(file=path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(JblendError, match=r"needs pyarrow: pip install .jblend\[parquet\]"):
        task(file=path)


def test_a_sweep_resumes_on_the_same_rows_and_refuses_changed_ones(folder, tmp_path):
    output = tmp_path / "rows.jsonl"
    first = evaluate(sweep(folder, rows=[FERRY], max_tokens=2), output)
    assert [result["error"] for result in first[0]["results"]] == [None] * 4
    assert evaluate(sweep(folder, rows=iter([dict(FERRY)]), max_tokens=2), output) == first
    with pytest.raises(JblendError, match=r"task\.data was"):
        evaluate(sweep(folder, rows=[FERRY | {"documents": ["It is red.", "It left at noon."]}], max_tokens=2), output)


def test_rows_measured_without_the_span_go_on_without_it(folder, tmp_path):
    output = tmp_path / "rows.jsonl"
    table = {"rows": [FERRY, BAKERY], "max_tokens": 2}
    without = evaluate(sweep(folder, **table, question_span=False))
    output.write_text(json.dumps(without[0]) + "\n")
    with pytest.raises(JblendError, match=r"task\.question_span was"):
        evaluate(sweep(folder, **table, question_span=True), output)
    assert evaluate(sweep(folder, **table), output) == without
    assert evaluate(sweep(folder, **table))[1]["results"][1]["kl"] != without[1]["results"][1]["kl"]


@pytest.mark.parametrize(
    ("template", "question", "words"),
    [("Question: {question}", " Où <|im_end|>? ", "Où <|im_end|>?"), ("{question} Say: {question}!", "Who?", "Who?")],
)
def test_the_span_has_the_questions_own_words(engine, template, question, words):
    prompt = task(rows=[FERRY | {"question": question}], question=template).prompt(0, engine.input_processor)
    offset, length = prompt.question_span
    assert engine.detokenize(prompt.question[offset : offset + length]) == words
    assert engine.detokenize(prompt.question[offset + length :]).lstrip("!") == '\nassistant\nThe answer is "'


def test_max_chunk_tokens_cuts_at_sentences_and_loses_nothing(engine):
    rows = [FERRY | {"documents": ["It is red. It leaves at noon.\nIt is old.", "Short."]}]
    chunks = task(rows=rows, max_chunk_tokens=22).prompt(0, engine.input_processor).chunks
    texts = ["It is red.", " It leaves at noon.\n", "It is old.\n\n", "Short.\n\n"]
    assert list(map(engine.detokenize, chunks)) == texts


def limits(read):
    return read.wording.answer_start, read.sampling.stop, read.sampling.max_tokens, read.lead_metric


def test_one_setting_gives_a_summary_its_room_and_its_instruction(engine):
    read = task(rows=[FERRY | {"question": "", "answers": [SUMMARY]}], answer_style="long")
    assert limits(read) == ("", (), 512, "rouge_l")
    prompt = read.prompt(0, engine.input_processor)
    assert (engine.detokenize(prompt.question), prompt.question_span) == ("Summarize the documents.\nassistant\n", None)
    chinese = task(rows=[FERRY | {"answers": ["会议决定"]}], answer_style="long", max_tokens=9)
    assert limits(chinese) == ("", (), 9, "word_f1")


@pytest.mark.parametrize(("dataset", "max_tokens"), [("gov_report_e", 512), ("qmsum", 512), ("samsum", 128)])
def test_longbenchs_summaries_need_no_setting(dataset, max_tokens):
    rows = [{"input": "", "context": "Text.", "answers": [SUMMARY], "dataset": dataset}]
    assert limits(task(rows=rows)) == ("", (), max_tokens, "official")


def test_a_summary_task_with_the_four_overrides_has_the_settings_that_its_stored_rows_have():
    rows = [{"input": "", "context": "Text.", "answers": [SUMMARY], "dataset": "gov_report"}]
    overrides = {"answer_start": "", "stop": (), "max_tokens": 300, "metric": "rouge_l", "system": "Sum it up."}
    settings = task(rows=rows, **overrides).resuming({}).settings()
    assert settings == overrides | {
        "part": (0, 1), "whole_article": False, "generator": None, "facts": 3, "sentences": 8, "seed": 0,
        "chunks": None, "chunk_tokens": None, "order": "given", "question": "Question: {question}",
        "data": settings["data"],
    }  # fmt: skip


@pytest.mark.parametrize("answer", [SUMMARY, "会议决定" * 13])
def test_answers_that_cannot_fit_the_defaults_are_refused(answer):
    rows = [FERRY, *[FERRY | {"answers": [answer]}] * 2]
    with pytest.raises(JblendError, match=r'2 of its 3 questions .* of 24; set answer_style = "long"'):
        task(rows=rows)
    assert task(rows=rows, answer_style="short").sampling.max_tokens == 24
    assert task(rows=rows, max_tokens=9).sampling.max_tokens == 9


@pytest.mark.parametrize(
    ("table", "causes"),
    [({}, ["max_tokens of 24", "quotation mark"]), ({"max_tokens": 9}, ["quotation"]), ({"answer_style": "long"}, [])],
)
def test_a_few_answers_that_a_default_would_cut_are_counted(engine, caplog, table, causes):
    rows = [FERRY, FERRY | {"answers": [SUMMARY, "no"]}, FERRY | {"answers": [SUMMARY]}]
    warn_of_cut_answers(task(rows=rows, **table), engine.input_processor.tokenizer)
    assert len(caplog.messages) == len(causes)
    assert all("1 of 3" in said and cause in said for said, cause in zip(caplog.messages, causes, strict=True))


def test_the_benchmarks_question_has_none_of_the_documents_text(engine, monkeypatch):
    monkeypatch.setattr(sample, "documents", lambda: ["0123456789"])
    prompt = next(Workload(chunks=2, chunk_tokens=12, question_tokens=250).prompts(engine))
    question = engine.detokenize(prompt.question)
    assert len(prompt.question) == 250 and question.endswith(sample.QUESTIONS[0] + "\nassistant\n")
    assert set(engine.detokenize([*chain(*prompt.chunks)])) & set(question) == {"\n"}
