"""The readers, the generators, and how a task lays out its chunks."""

import json
import re
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jblend import JblendError
from jblend.evaluation.tasks.generators import generate_example
from jblend.evaluation.tasks.readers import read_examples
from jblend.evaluation.tasks.task import Task

DOCUMENTS, ASKED = ["Inn\nThe café is red.", "Pier\nIt is long. It is old."], "What colour?"
TITLES, SENTENCES = ["Inn", "Pier"], [["The café is red."], ["It is long.", " It is old."]]
HOTPOT = {"question": ASKED, "answer": "red", "supporting_facts": [["Inn", 0]]}
ROWS = {
    "hotpotqa": HOTPOT | {"context": list(zip(TITLES, SENTENCES, strict=True))},
    "hotpotqa from the hub": HOTPOT
    | {"context": {"title": TITLES, "sentences": SENTENCES}, "supporting_facts": {"title": ["Inn"], "sent_id": [0]}},
    "longbench": {"input": ASKED, "answers": ["red"], "context": "Passage 1:\n{}\nPassage 2:\n{}".format(*DOCUMENTS)},
    "qcfuse": {"input": ASKED, "answers": ["red"], "context": DOCUMENTS},
    "cacheblend": {
        "question": ASKED,
        "answers": [["red"]],
        "ctxs": [{"title": title, "text": "".join(text)} for title, text in zip(TITLES, SENTENCES, strict=True)],
    },
}
SAVED = {
    "lines": lambda row: (dumps(row) + "\n" + dumps(row)).encode(),
    "a BOM, CRLF and blank lines": lambda row: f"\r\n{dumps(row)}\r\n\r\n{dumps(row)}\r\n \r\n".encode("utf-8-sig"),
    "UTF-16": lambda row: f"{dumps(row)}\n{dumps(row)}".encode("utf-16"),
    "an indented list": lambda row: dumps([row, row], indent=1).encode(),
}


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def replace(task, **changes):
    return Task.parse("task", {name: getattr(task, name) for name in Task.model_fields} | changes)


def squad(path, articles=8):
    asked = lambda at: [{"id": at, "question": f"{at}?", "answers": [{"text": at}]}]
    paragraphs = lambda name: [{"context": f"{name}{n} is here.", "qas": asked(f"{name}{n}")} for n in range(3)]
    path.write_text(dumps({"version": "1.1", "data": [{"paragraphs": paragraphs(n)} for n in "abcdefgh"[:articles]]}))
    return str(path)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", ROWS)
def test_every_form_gives_the_same_example_however_it_is_saved(tmp_path, form, saved):
    (path := tmp_path / "task").write_bytes(SAVED[saved](ROWS[form]))
    first, second = read_examples(path, None, False)
    assert [each.strip() for each in first.documents if each] == DOCUMENTS
    assert (first.question, first.answers, second.source) == (ASKED, ("red",), 1)
    assert [first.documents[at].strip() for at in first.gold] == DOCUMENTS[:1]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (dumps(ROWS["qcfuse"]).encode("cp1252"), "save it as UTF-8"),
        (b"", "holds no questions"),
        (b'{"input": "?", "context": ["a"]}\n{"input": "cut', "line 2"),
        (b'{"input": "?", "context": ["a"]}\n\n{"context": ["a"]}', "line 3: input is missing"),
        (b'[{"prompt": "?"}]', r"item 1: its fields \(prompt\) fit no form"),
        (b'{"input": "?", "context": [null]}', "each of context must be a string"),
        (b'{"input": "?", "context": []}', "no documents"),
        (b'{"question": "?", "context": ["a"]}', "a list of .title, sentences."),
        (b'{"data": [{"paragraphs": [3]}]}', "must be a JSON object"),
        (b"[" * 100_000, "not valid JSON"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, data, cause):
    (path := tmp_path / "task").write_bytes(data)
    with pytest.raises(JblendError, match=cause):
        read_examples(path, None, False)


@pytest.mark.parametrize(
    ("name", "count"), [("xquad.en.json", 1190), ("hotpot_dev_distractor_100.json", 103), ("musique_s.json", 150)]
)
def test_public_files_read_whole(name, count):
    if not (path := Path(__file__).parents[3] / "shared" / "data" / name).exists():
        pytest.skip("the data is not here")
    assert sum(bool(each.answers and each.documents) for each in read_examples(path, None, False)) == count


def test_parts_share_no_article_and_more_examples_keep_the_first(tmp_path, engine):
    file = squad(tmp_path / "squad.json")
    late = Task(file=file, part=(0.5, 1), system="")
    assert replace(late, examples=5).chosen == late.chosen[:5] != replace(late, examples=5, seed=1).chosen
    for index, example in enumerate(late.chosen):
        names = [engine.detokenize(ids)[:2] for ids in late.prompt(index, engine.input_processor).chunks]
        assert len(set(names)) == 6 and min(names) >= "e"
        assert [name for name in names if name[0] == example.id[0]] == [example.id]


def test_chunk_size_count_and_order_are_settings(tmp_path, engine):
    task = Task(file=squad(tmp_path / "squad.json"), whole_article=True)
    chunks = lambda **settings: replace(task, **settings).prompt(0, engine.input_processor).chunks
    whole, gold = chunks(), engine.input_processor.tokenize_document(f"{task.chosen[0].id} is here.")
    assert list(map(len, cut := chunks(chunk_tokens=10))) == [10, 10, 10, 9] and [*chain(*cut)] == [*chain(*whole)]
    assert chunks(chunks=1) == (gold,) and len(chunks(chunks=1, chunk_tokens=1)) == len(gold)
    assert chunks(chunks=9, order="gold_first")[0] == gold == chunks(chunks=9, order="gold_last")[8]
    assert sorted(mixed := chunks(chunks=9, order="shuffled")) == sorted(chunks(chunks=9)) and mixed != chunks(chunks=9)
    with pytest.raises(JblendError, match="makes only 24"):
        chunks(chunks=25)


@pytest.mark.parametrize("size", [10, 5000])
def test_cutting_a_generators_documents_drops_nothing(engine, size):
    task = Task(generator="needles", examples=1, chunks=3, sentences=1, facts=1)
    whole, cut = (each.prompt(0, engine.input_processor) for each in (task, replace(task, chunk_tokens=size)))
    assert len(whole.chunks) == 3 != len(cut.chunks) and cut.ids == whole.ids


@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 7))
def test_generated_answers_are_what_a_reader_of_the_documents_finds(seed, facts, documents):
    def made(kind):
        example, again, other = (generate_example(kind, seed, index, facts, documents, 3) for index in (0, 0, 1))
        assert example == again != other
        assert len(example.documents) == documents
        return example, " ".join(example.documents)

    for kind, count in (("needles", 1), ("values", facts)):
        example, text = made(kind)
        found = re.findall(rf"for {example.question.split()[-1][:-1]} is (\d+)", text)
        assert sorted(found) == sorted(example.answers) and len(found) == count
    example, text = made("variables")
    reached = re.findall(r"\d+", example.question)
    for name, source in re.findall(r"VAR (\w+) = (\w+)", text):
        reached += [name] * (source in reached)
    assert tuple(reached[1:]) == example.answers and len(example.answers) == facts
    example, text = made("bridge")
    home = re.search(rf"{example.question.split()[-2]} lives in the village of (\w+)", text)
    code = re.search(rf"code of {home[1]} is (\d+)", text)
    assert (code[1],) == example.answers
    assert documents == 1 or not any(home[0] in each and code[0] in each for each in example.documents)
