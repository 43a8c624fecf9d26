"""The field's corpora, and what pandas and Excel export, read as they were meant."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jblend import JblendError
from jblend.engine.indexing import sources
from jblend.engine.indexing.columns import Columns
from jblend.host import files
from tests.store.test_indexing import read

FERRY, BAKERY = "The ferry leaves.", "The bakery opens."
TEXTS = st.text(st.sampled_from('ab "",;\t\n'), min_size=1, max_size=8).map(lambda text: f"x{text}x")


@pytest.mark.parametrize(
    ("name", "data", "want"),
    [
        ("beir.jsonl", '{"_id": "d1", "title": "T", "text": "x", "metadata": {}}', [("d1", "T\nx")]),
        ("collection.tsv", '0\t"Tern" sails, daily.\n1\t"Hello"\n2\tA 12" disc', [("0", '"Tern" sails, daily.'), ("1", '"Hello"'), ("2", 'A 12" disc')]),
        ("msmarco-docs.tsv", "D15\thttps://a.example/b\tT\tx\nD2\thttp://a.example\t\ty", [("D15", "T\nx"), ("D2", "y")]),
        ("msmarco-v2.jsonl", '{"pid": "p1", "passage": "x", "docid": "d"}\n{"pid": "p2", "passage": "y", "docid": "d"}', [("p1", "x"), ("p2", "y")]),
        ("psgs_w100.tsv", 'id\ttext\ttitle\n1\t"He said ""no"""\tT\n2\t"y"\t"A ""B"""', [("1", 'T\nHe said "no"'), ("2", 'A "B"\ny')]),
        ("flashrag.jsonl", json.dumps({"id": "0", "title": "T", "contents": '"T"\nx'}), [("0", '"T"\nx')]),
        ("gaps.jsonl", '{"id": 1.0, "text": "x"}\n{"id": NaN, "text": "y"}', [("1", "x"), ("gaps.jsonl:2", "y")]),
        ("indexed.csv", ",id,text\n0,a,x\n", [("a", "x")]),
        ("columns.json", '{"id": {"0": "a", "1": "b"}, "text": {"0": "x", "1": "y"}}', [("a", "x"), ("b", "y")]),
        ("split.json", '{"columns": ["id", "text"], "index": [0], "data": [["a", "x"]]}', [("a", "x")]),
        ("table.json", '{"schema": {}, "data": [{"index": 0, "id": "a", "text": "x"}]}', [("a", "x")]),
        ("joined.csv", "id,text\n1,x\ntext,id\ny,2\nTitle,ID,Body\nT,3,z", [("1", "x"), ("2", "y"), ("3", "T\nz")]),
        ("words.csv", "id,type,section,text\n2,document,title,Report\n3,a,b,x", [("2", "Report"), ("3", "x")]),
        ("one.tsv", 'text\n"x\ny"', [("one.tsv:1", "x\ny")]),
        ("table.tsv", 'id\ttext\n1\t"Prices:\napple\t3\npear\t4"', [("1", "Prices:\napple\t3\npear\t4")]),
        ("commas.tsv", "0\tCall, text, or write.\n1\tx", [("0", "Call, text, or write."), ("1", "x")]),
        ("pid.csv", "pid,doc_id,text\n7,a,x\n7,b,y", [("a", "x"), ("b", "y")]),
        ("index.json", '{"d1": {"title": "T", "text": "x"}, "0": {"id": "b", "text": "y"}}', [("d1", "T\nx"), ("b", "y")]),
        ("stray.tsv", 'id\ttext\n1\t"x\n2\ty\n3\tz"\n4\tw', [("1", '"x'), ("2", "y"), ("3", 'z"'), ("4", "w")]),
    ],
)  # fmt: skip
def test_a_known_dialect_reads_right_plain_or_gzipped(name, data, want, tmp_path):
    assert read(tmp_path / name, data) == want
    zipped = read(tmp_path / f"{name}.gz", gzip.compress(data.encode()))
    assert [text for _, text in zipped] == [text for _, text in want]


@given(st.lists(TEXTS, max_size=6), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_a_csv_writer_wrote_reads_back(tmp_path_factory, texts, delimiter, quoting):
    texts = ['He said "no".', *texts]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    want = [(str(id), sources._normalize_whitespace(text)) for id, text in enumerate(texts)]
    assert read(tmp_path_factory.getbasetemp() / "written.csv", file.getvalue()) == want


@given(st.lists(st.text('ab ",', max_size=6), max_size=6))
def test_a_plain_tsv_keeps_every_row_and_every_quote(tmp_path_factory, texts):
    texts = ['A 12" disc.'] * 6 + texts
    data = "id\ttext\n" + "".join(f"{id}\t{text}\n" for id, text in enumerate(texts))
    found = read(tmp_path_factory.getbasetemp() / "plain.tsv", data)
    assert found == [(str(id), text.strip()) for id, text in enumerate(texts)]


@pytest.mark.parametrize("bad", ['2,"open', '2,"Tern" sails', "2,a,b", "2," + "x" * 300])
def test_a_bad_row_of_a_csv_costs_only_itself(bad, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_TEXT", 100)
    first, error, *rest = read(tmp_path / "a.csv", f'id,text\n1,x\n{bad}\n3,y\n4,"z,\nw"\n')
    assert "a.csv, line 3: " in error and [first, *rest] == [("1", "x"), ("3", "y"), ("4", "z,\nw")]


def test_quotes_that_never_close_are_not_followed_again_from_every_line(tmp_path, monkeypatch):
    lines_read, reader = [], csv.reader
    monkeypatch.setattr(
        csv, "reader", lambda lines, **options: reader((lines_read.append(1) or line for line in lines), **options)
    )
    assert len(read(tmp_path / "a.csv", "id,text\n" + 'a","b\n' * 500)) == 500
    assert len(lines_read) < 1500


def test_a_long_run_of_carriage_returns_is_read(tmp_path):
    """In quadratic time these would take hours."""
    text = "a" + "\r" * 3_000_000 + "b"
    assert read(tmp_path / "a.txt", text) == [("a.txt", "a\n\nb")]
    assert read(tmp_path / "a.jsonl", json.dumps({"id": 1, "text": text})) == [("1", "a\n\nb")]


@pytest.mark.parametrize(("name", "data"), [("a.txt", "é€"), ("a.csv", "text\né€"), ("a.jsonl", '{"text": "é€"}')])
def test_a_named_encoding_is_used_and_a_missing_one_is_asked_for(name, data, tmp_path):
    assert "--encoding" in read(tmp_path / name, data.encode("cp1252"))[0]
    (source,) = sources.find_files(tmp_path / name, None)
    assert [document.text for document in sources.read_documents(source, Columns(), "cp1252")] == ["é€"]


@pytest.mark.parametrize("name", ["nonsense", "base64", "", 5])
def test_an_encoding_that_is_none_is_refused(name):
    with pytest.raises(JblendError, match="encoding must be a name such as"):
        files.require_encoding(name)


def test_a_gzipped_file_that_is_cut_short_is_named(tmp_path):
    assert "cannot read" in read(tmp_path / "a.txt.gz", gzip.compress(FERRY.encode())[:-9])[0]


def test_skipped_files_are_named(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(BAKERY)
    (tmp_path / "b.docx").touch()
    sources.find_files(tmp_path, None)
    assert "b.docx" in caplog.text
