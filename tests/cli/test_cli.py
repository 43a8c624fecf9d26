"""The commands, run as a user runs them."""

import json

import pytest

from jblend import Engine, Prompt, Sampling
from jblend.cli.terminal import printable
from jblend.host import files
from tests import tiny


def test_ask_answers_as_the_python_api_does_and_reuses_the_documents(jblend, folder, tmp_path):
    (tmp_path / "a.txt").write_text("The pier is red.")
    common = ("ask", "--model", folder, "--max-tokens", 9, "--system", "S", "--question", "Colour?", tmp_path / "a.txt")
    want = Engine.from_pretrained(folder).generate(
        Prompt(system="S", documents=["The pier is red."], question="Colour?"), Sampling(9)
    )
    status, out, err = jblend(*common, "--question", "Why?", "--json")
    first, second = map(json.loads, out.splitlines())
    assert (status, first["text"], first["blend"]["recomputed"]) == (0, want.text, want.blend.recomputed)
    assert (first["usage"]["encoded"], second["usage"]["encoded"]) == (18, 0)
    assert "compiling" in err and "encoding" in err
    assert jblend(*common)[1] == printable(want.text) + "\n"


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (b"\x89PNG\r\n\x1a\n\x00\x00", (), "is not Unicode text"),
        (b"PK\x03\x04\x14\x00\x00", (), "is not a text file"),
        ("café au lait".encode("cp1252"), (), "save it as UTF-8"),
        (None, (), "No such file"),
        (b"x" * (files.LARGEST_TEXT + 1), (), "over the limit of 16 MiB"),
        (b"x" * 400, (), "over the model's context"),
        (b"fine", ("--ratio", "nan"), "ratio must be a finite number"),
        (b"fine", ("--ratio", "15"), "ratio must be from 0 to 1"),
        (b"fine", ("--model", "/no/such/folder"), "neither a folder here nor a hub name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_line(jblend, folder, tmp_path, data, options, cause):
    if data:
        (tmp_path / "a").write_bytes(data)
    message, out, _ = jblend("ask", "--model", folder, "--question", "?", *options, tmp_path / "a")
    assert message.startswith("jblend: ") and cause in message and "\n" not in message and not out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "a").write_bytes(f"Café{end}{end}😀{end}".encode(encoding))
    assert files.read_text(tmp_path / "a") == "Café\n\n😀\n"


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9b\n\t[b]é") == "a\\x1b[2J\\r\\x9b\n\t[b]é"


def test_bench_times_each_phase(jblend, tmp_path):
    config = tiny.save(tmp_path, tokenizer=False) / "config.json"
    options = (
        "bench",
        "--model",
        config,
        "--random-weights",
        "--chunks",
        2,
        "--chunk-tokens",
        8,
        "--repeats",
        1,
        "--ratio",
        0.25,
        "--beside",
        "cacheblend",
    )
    seconds = json.loads(jblend(*options, "--json")[1])["seconds"]
    assert set(seconds["full prefill"]) == {"prefill", "first_token", "decode"}
    assert set(seconds["ratio 0.25"]) == {"place", "probe", "select", "recompute", "first_token"}
    assert set(seconds["cacheblend 0.25"]) >= {"place", "drift", "recompute"}
    assert set(seconds["nothing cached"]) == {"encode", *seconds["ratio 0.25"]}
    assert "times sooner" in jblend(*options)[1]


def test_the_demo_shows_both_answers_and_the_recomputed_words(jblend, tmp_path, monkeypatch):
    monkeypatch.setattr("jblend.text.sample.documents", lambda: ["First\nxxxxxxxx", "Second\nyyyyyyy"])
    status, out, _ = jblend("demo", "--model", tiny.save(tmp_path), "--ratio", 1, "--question", "Which?")
    rows = {line[:5]: " ".join(line.split()) for line in out.splitlines()}
    assert status == 0 and rows["First"] == "First 16 of 16 First xxxxxxxx"
    assert rows["full "].split(" s ", 1)[1] == rows["blend"].split(" s ", 1)[1]
