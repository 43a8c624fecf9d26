"""HTML, PDF and Parquet files, as `jblend index` reads them."""

import gzip
import io
import sys
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pypdf
import pytest
from bs4 import BeautifulSoup

from jblend import JblendError
from jblend.engine.indexing import pdf, sources
from jblend.host import files, parquet
from tests.store.test_indexing import read

PAGE = """<!DOCTYPE html>
<html>
  <head>
    <title>Ferries</title>
    <style>p { color: red }</style>
    <script>if (a < b) document.write("<p>Hidden</p>")</script>
  </head>
  <body>
    <!-- a note -->
    <p>The <b>fer</b>ry leaves\x20
       at noon &amp; six.</p>
    <template><p>Unused</p></template>
    <p>Tickets: 3&nbsp;&euro;</p>
  </body>
</html>
"""
IMAGE_ONLY = "q 9 0 0 9 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"


def showing(*lines):
    """Return the PDF operators that show these lines."""
    return "BT /F 12 Tf 14 TL 50 700 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"


def make_pdf(*pages):
    """Write a PDF from each page's operators, without pypdf."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 612 792] >>".encode(),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for operators in pages:
        stream = zlib.compress(operators.encode("cp1252"))
        page = b"<< /Type /Page /Parent 2 0 R /Resources << /Font << /F 3 0 R >> >> /Contents %d 0 R >>"
        objects.append(page % (len(objects) + 2))
        objects.append(b"<< /Filter /FlateDecode /Length %d >>\nstream\n%s\nendstream" % (len(stream), stream))
    data = b"%PDF-1.4\n"
    table = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return (
        data + table + b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(data))
    )


def encrypted(data, password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    writer.encrypt(password, "owner", algorithm="AES-128")
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def make_parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


FERRY_PDF = make_pdf(showing("The ferry leaves."))


def test_a_page_gives_the_text_that_loaders_get_without_scripts_styles_or_markup(tmp_path):
    want = "Ferries\n\n\n\n\n\nThe ferry leaves \n       at noon & six.\n\nTickets: 3\xa0€"
    assert BeautifulSoup(PAGE, "html.parser").get_text().strip() == want
    assert read(tmp_path / "a.html", PAGE) == [("a.html", want)]
    assert read(tmp_path / "a.HTM.gz", gzip.compress(PAGE.replace("\n", "\r\n").encode())) == [("a.HTM.gz", want)]


@pytest.mark.parametrize(
    ("markup", "want"),
    [
        ("<h1>Fares</h1>Single<br>Return<table><tr><td>1</td><td>2</td></tr></table>", "Fares\nSingle\nReturn\n1\n2"),
        ('<?xml version="1.0"?><doc><p>x</p></doc>', "x"),
        ("https://a.example/", "https://a.example/"),
        pytest.param("<div>" * 3000 + "x", "x", id="deep"),
        ("x&#xD800;", "x\ufffd"),
    ],
)
def test_blocks_stay_apart_and_odd_markup_is_read(markup, want, tmp_path):
    assert read(tmp_path / "a.html", markup) == [("a.html", want)]


@pytest.mark.parametrize(
    ("declaration", "saved_as", "option", "text"),
    [
        ("", "utf-8", None, "Café"),
        ('<meta charset="ISO-8859-1">', "cp1252", None, "“Café”"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">', "shift_jis", None, "渡し船"),
        ('<?xml version="1.0" encoding="koi8-r"?>', "koi8-r", None, "Паром"),
        ('<meta charset="utf-16">', "utf-8", None, "Café"),
        ('<meta charset="{{ charset }}">', "utf-8", None, "Café"),
        ('<meta charset="cp1252">', "utf-8-sig", None, "Café"),
        ('<meta charset="utf-8">', "utf-16", "cp1252", "Café"),
        ("", "cp1251", "cp1251", "Паром"),
        ('<meta charset="cp1252">', "cp1251", "cp1251", "Паром"),
    ],
)
def test_a_mark_then_the_option_then_the_declaration_give_the_encoding(declaration, saved_as, option, text, tmp_path):
    (tmp_path / "a.html").write_bytes(f"{declaration}<p>{text}</p>".encode(saved_as))
    (document,) = sources.read_documents(sources.find_files(tmp_path, None)[0], sources.Columns(), option)
    assert document.text == text


def test_a_pdf_keeps_its_lines_and_names_its_pages_without_text(tmp_path, caplog):
    data = make_pdf(showing("The café ", "opens"), IMAGE_ONLY, showing("at six."))
    assert read(tmp_path / "a.pdf", data) == [("a.pdf", "The café \nopens\nat six.")]
    assert caplog.messages == [f"{tmp_path / 'a.pdf'}: pages without text, as scanned ones are: 2"]


def test_a_pdf_that_opens_without_a_password_is_read(tmp_path):
    assert read(tmp_path / "a.pdf", encrypted(FERRY_PDF, "")) == [("a.pdf", "The ferry leaves.")]


def test_a_pdf_that_loses_a_page_to_damage_says_so(tmp_path, caplog):
    data = make_pdf(showing("One."), showing("Two.")).replace(b"/Contents 7 0 R", b"/Contents 9 0 R")
    assert read(tmp_path / "a.pdf", data) == [("a.pdf", "One.")]
    assert "a.pdf may be damaged" in caplog.text


BAD_FILES = {
    "scanned.pdf": (make_pdf(IMAGE_ONLY), "no text; if it is scanned"),
    "locked.pdf": (encrypted(FERRY_PDF, "secret"), "it is encrypted"),
    "cut.pdf": (FERRY_PDF[:300], "it is damaged"),
    "empty.pdf": (b"", "it is damaged"),
    "page.pdf": (b"<html>Not found</html>", "is not a PDF"),
    "undeclared.html": ("<p>Café</p>".encode("cp1252"), "name its encoding"),
    "picture.html": (b"GIF89a\x00\x01", "not a text file"),
    "cut.parquet": (make_parquet({"text": ["x"]})[:-9], "not a readable Parquet file"),
    "other.parquet": (make_parquet({"words": ["x", "y"]}), "no column 'text', only 'words'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(name, tmp_path):
    data, cause = BAD_FILES[name]
    (message,) = read(tmp_path / name, data)
    assert message.count(name) == 1 and cause in message


@pytest.mark.parametrize(("module", "limit"), [(pdf, "MAX_PDF_BYTES"), (pdf, "MAX_PAGES"), (files, "LARGEST_TEXT")])
def test_a_pdf_past_a_limit_is_refused(module, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(module, limit, 1)
    (message,) = read(tmp_path / "a.pdf", make_pdf(showing("x"), showing("y")))
    assert "over the limit" in message


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gzip"])
def test_parquet_has_the_column_rules_of_other_tables(name, tmp_path):
    columns = {"Doc ID": [1.0, None], "Title": ["T", None], "Body": ["x \r\ny", "z"], "vector": [[0.5], [1.5]]}
    assert read(tmp_path / name, make_parquet(columns)) == [("1", "T\nx\ny"), (f"{name}:2", "z")]
    assert read(tmp_path / name, make_parquet({"k": [7], "w": ["x"]}), text="W", id="k") == [("7", "x")]


def test_a_bad_parquet_row_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    monkeypatch.setattr(files, "LARGEST_TEXT", 5)
    texts = pa.array([b"a", b"\xff", b"too long", b"d", b"e"]).view(pa.string())
    first, not_text, too_long, *rest = read(tmp_path / "a.parquet", make_parquet({"text": texts, "junk": texts}))
    assert [first, *rest] == [("a.parquet:1", "a"), ("a.parquet:4", "d"), ("a.parquet:5", "e")]
    assert "row 2: its text is not UTF-8" in not_text and "row 3: it is over the limit" in too_long


def test_a_damaged_row_group_costs_only_its_rows(tmp_path):
    data = bytearray(make_parquet({"text": list("abcde")}, row_group_size=2))
    start = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0).data_page_offset
    data[start : start + 8] = bytes(8)
    *before, message, last = read(tmp_path / "a.parquet", bytes(data))
    assert [*before, last] == [("a.parquet:1", "a"), ("a.parquet:2", "b"), ("a.parquet:5", "e")]
    assert "row 3: the file is damaged from here to row 4" in message


@pytest.fixture
def mixed(tmp_path):
    """A folder with one file of each format that needs the extra, and a plain one."""
    folder = tmp_path / "mixed"
    folder.mkdir()
    (folder / "a.html").write_text("<p>Open.</p>")
    (folder / "b.pdf").write_bytes(FERRY_PDF)
    (folder / "c.parquet").write_bytes(make_parquet({"id": ["c"], "text": ["Shut."]}))
    (folder / "d.txt").write_text("Late.")
    return folder


def test_a_folder_is_indexed_past_a_bad_file(new_engine, mixed, tmp_path):
    (mixed / "a.pdf").write_bytes(FERRY_PDF[:300])
    engine = new_engine(store=tmp_path / "store")
    assert engine.index(mixed, digests=False).failed == 1
    assert dict(engine.passages()) == {"a.html": "Open.", "b.pdf": "The ferry leaves.", "c": "Shut.", "d.txt": "Late."}


def test_without_the_extra_a_folder_passes_such_files_over_and_a_named_one_fails(mixed, monkeypatch, caplog):
    for module in ("bs4", "pypdf", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    assert [source.name for source in sources.find_files(mixed, None)] == ["d.txt"]
    assert "a.html; b.pdf; c.parquet" in caplog.text and "jblend[documents]" in caplog.text
    for name in ("a.html", "b.pdf", "c.parquet"):
        (message,) = read(mixed / name, b"")
        assert name in message and "jblend[documents]" in message
    (mixed / "d.txt").unlink()
    with pytest.raises(JblendError, match=r"nothing to index.*jblend\[documents\]"):
        sources.find_files(mixed, None)
