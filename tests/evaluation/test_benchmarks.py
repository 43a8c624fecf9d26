"""Each benchmark's file is read, and scored, as its authors do. The scores were worked out from their scripts."""

import json
from hashlib import sha256

import pytest

from jblend.evaluation import evaluate, metrics
from jblend.evaluation.official import official_score
from jblend.evaluation.rows import open_rows, read_rows
from jblend.evaluation.tasks.task import Task
from tests import tiny
from tests.released.test_formats import V1

ASKED = {"question": "When?", "answer": "noon"}
WIKI = ASKED | {"context": [["Ferry", ["It is red.", "It leaves at noon."]]], "evidences": []}
PARAGRAPHS = [
    {"title": "Bakery", "paragraph_text": "Not at noon."},
    {"paragraph_text": "At 12.", "is_supporting": True},
]
MUSIQUE = ASKED | {"paragraphs": PARAGRAPHS, "answer_aliases": ["12"], "answerable": True}
CTXS = [{"text": "It opened in 1972.", "isgold": False}, {"text": "It uses pier 7.", "isgold": True}]
MIDDLE = {"question": "Which?", "answers": ["the Pier 7", "7"], "ctxs": CTXS}


@pytest.fixture
def task(tmp_path):
    def of(*records):
        (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, records)))
        return Task.parse("task", {"file": str(tmp_path / "task.jsonl")})

    return of


def longbench(dataset, *answers, context="Text.", **more):
    return {"input": "?", "context": context, "answers": answers, "dataset": dataset} | more


@pytest.mark.parametrize(
    ("record", "documents", "gold", "lead"),
    [
        (WIKI, ["Ferry\nIt is red. It leaves at noon."], {0}, "official"),
        (ASKED | {"context": [["F", ["A Sr.", "B.", " At noon."]]]}, ["F\nA Sr.B. At noon."], {0}, "word_f1"),
        (MUSIQUE, ["Bakery\nNot at noon.", "At 12."], {1}, "official"),
        (MIDDLE, ["It opened in 1972.", "It uses pier 7."], {1}, "official"),
        (longbench("hotpotqa", "b", "", context=" Passage 1:\nA\nPassage 2:\nB"), ["", "A\n", "B"], {2}, "word_f1"),
        (longbench("dureader", "乙", context="文章1\n甲\n文章2\n乙"), ["", "甲\n", "乙"], {2}, "official"),
    ],
)
def test_a_file_gives_its_documents_and_its_gold(task, record, documents, gold, lead):
    (example,) = (read := task(record)).file_examples
    assert (list(example.documents), example.gold, read.lead_metric) == (documents, gold, lead)


def test_musique_keeps_aliases_and_leaves_out_what_has_no_answer(task):
    assert [each.answers for each in task(MUSIQUE, MUSIQUE | {"answerable": False}).file_examples] == [("noon", "12")]


@pytest.mark.parametrize(
    ("record", "answer", "score"),
    [
        (WIKI, "at noon", 2 / 3),
        (WIKI | {"answer": "yes"}, "Yes, it is", 0),
        (WIKI | {"answer": "no way"}, "No.", 0),
        (MUSIQUE, "12", 1),
        (MIDDLE | {"answers": ["the Pier 7"]}, "It is at pier, 7.", 1),
        (MIDDLE, "I see.\nPier 7", 0),
        (longbench("multifieldqa_zh", "北京大学。"), "北京大学", 1),
        (longbench("multifieldqa_zh", "我来到北京"), "北京！", 0.5),
        (longbench("dureader", "我来到北京"), "来到北京", 0.8),
        (longbench("vcsum", "我来到北京"), "", 0),
        (longbench("passage_retrieval_zh", "段落12"), "段落12或段落1", 0.5),
        (longbench("lsht", "体育", all_classes=["体育", "军事", "体"]), "体育、军事\n财经", 0.5),
        (longbench("triviaqa_e", "noon"), "\nnoon\nQuestion: why?", 1),
        (longbench("lcc", "abcd"), "# so\nabcx", 0.75),
    ],
)
def test_the_official_score_is_that_of_the_authors_script(task, record, answer, score):
    assert official_score(answer, task(record).file_examples[0]) == pytest.approx(score)


def test_chinese_is_compared_by_words():
    assert (metrics.word_f1("北京", ["我来到北京。"]), metrics.exact_match("北京", ["北京。"])) == (0.5, 1)


def test_a_blank_gold_answer_is_never_found_and_still_counts_in_the_hash_that_stored_rows_have(task):
    (example,) = (read := task(longbench("hotpotqa", "", "noon", " "))).file_examples
    assert example.answers == ("noon",) and example.gold == set()
    assert read.settings()["data"] == sha256(b"('0', '?', ('Text.',), ('', 'noon', ' '), [])").hexdigest()[:16]


def test_a_sweep_and_its_report_lead_with_the_official_score(task, folder, jblend, tmp_path):
    engine = {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"}
    tasks = [{"file": task(MIDDLE | {"answers": ["\ufffd"]}).file, "max_tokens": 8}]
    (row,) = evaluate(
        {"models": [str(folder)], "tasks": tasks, "engine": engine, "preambles": ["none"]}, tmp_path / "rows"
    )
    found = [float("\ufffd" in result["answer"].split("\n")[0]) for result in row["results"]]
    assert [result["official"] for result in row["results"]] == found and any(found)
    status, out, _ = jblend("report", tmp_path / "rows", "--output", tmp_path / "report")
    assert status == 0 and "official" in out and ",official," in (tmp_path / "report/report.csv").read_text()


@pytest.mark.parametrize(("kept", "rest"), [(0, 0), (1, 0), (1, 40), (1, -1)])
def test_a_results_file_that_ends_in_nuls_resumes(tmp_path, kept, rest):
    first, second = (V1 / "rows.jsonl").read_bytes().splitlines(keepends=True)
    (path := tmp_path / "rows.jsonl").write_bytes(first * kept + second[:rest] + bytes(4001))
    with open_rows(path) as file:
        assert len(file.earlier_rows) == kept + (rest == -1)
        file.append(json.loads(second))
    assert list(read_rows(path))[-1].row == json.loads(second) and b"\0" not in path.read_bytes()
