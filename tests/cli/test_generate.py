"""`jblend generate`, and the reader of JSON Lines."""

import json

import pytest

from jblend import Prompt, Sampling
from jblend.host import files
from jblend.selectors import FullPrefill, QCFuse
from tests import tiny

TINY = [f"--set={name}={json.dumps(value)}" for name, value in tiny.SETTINGS.items()]
ASKED = {"question": "Colour?", "documents": ["The pier is red.", "Café"]}
BAD = {
    b'{"question": "cut': "not valid JSON",
    b"[1]": "one JSON object",
    b'{"question": "caf\xe9"}': "save the file as UTF-8",
    b'{"questoin": "?"}': "did you mean question",
    b'{"documents": []}': "question is missing",
    b'{"question": "?", "question": "!"}': "given twice",
    b'{"question": "?", "top_k": 0.01}': "top_k",
    b'{"question": "?", "id": NaN}': "id must be",
    b'{"question": "?", "selector": "os.system"}': "unknown selector",
    b'{"question": "?", "selector": {"name": "qcfuse", "layers": [9]}}': "layer 9",
    b'{"question": "' + b"x" * 400 + b'"}': "over the model's context",
    b'{"question": "' + b"x" * files.LARGEST_TEXT + b'"}': "over the limit",
    b"[" * 100_000: "not valid JSON",
}


def test_each_bad_line_is_reported_by_number_and_costs_no_other_result(jblend, folder, engine, tmp_path):
    good = [
        ASKED | {"id": "first", "max_tokens": 20, "stop": None},
        ASKED | {"selector": "full", "temperature": 1, "seed": 3},
        ASKED | {"selector": {"name": "QCFuse", "digest": 0.5}, "ratio": 0.4},
    ]
    first, *rest = (json.dumps(each).encode() for each in good)
    (tmp_path / "in").write_bytes(b"\n".join([first, b"", *BAD, *rest]))
    options = "--max-tokens", 5, "--trace", tmp_path / "trace.json", "--output", tmp_path / "out"
    message, _, err = jblend("generate", tmp_path / "in", "--model", folder, *TINY, *options)
    one, *bad, two, three = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "13 of 16 requests failed" in message and (one["id"], three["line"]) == ("first", 17)
    for number, (record, cause) in enumerate(zip(bad, BAD.values(), strict=True), 3):
        assert record["line"] == number and cause in record["error"] and f"line {number}: " in err
    want = [(Sampling(20), None), (Sampling(5, temperature=1, seed=3), FullPrefill()), (Sampling(5), QCFuse(0.4, 0.5))]
    for record, how in zip((one, two, three), want, strict=True):
        done = engine.generate(Prompt(**ASKED), *how)
        assert (record["text"], record["blend"]["recomputed"]) == (done.text, done.blend.recomputed)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("\n", (), "holds no requests"),
        ("{}", ("--output", "in"), "must be a new file"),
        ("{}", ("--output", "out", "--trace", "./x/../out"), "a new file of its own"),
        ("{}", ("--selector", "qcfus"), "did you mean qcfuse"),
        ("{}", ("--set", "pages"), "NAME=VALUE"),
        ("{}", ("--set", "policy=fair"), "decode_first or mixed"),
    ],
)
def test_a_bad_command_is_refused_before_any_work(jblend, folder, tmp_path, monkeypatch, text, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text(text)
    message, out, _ = jblend("generate", "in", "--model", folder, *options)
    assert cause in message and not out and (tmp_path / "in").read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_read_the_same_however_they_were_saved(tmp_path, encoding, end):
    (tmp_path / "a").write_bytes(f'{{"a": "é\u2028😀"}}{end} {end}{{}}'.encode(encoding))
    assert [(n, files.parse_object(line)) for n, line in files.read_lines(tmp_path / "a")] == [
        (1, {"a": "é\u2028😀"}),
        (3, {}),
    ]


def test_whole_numbers_may_be_floats_and_the_encoding_may_be_named(jblend, folder, tmp_path):
    line = '{"id": 1.0, "question": "é", "documents": ["x"], "max_tokens": 2.0, "ignore_eos": true}'
    (tmp_path / "a.jsonl").write_bytes(line.encode("cp1252"))
    status, out, _ = jblend("generate", tmp_path / "a.jsonl", "--model", folder, *TINY, "--encoding", "cp1252")
    assert status == 0 and '"id": 1,' in out and len(json.loads(out)["token_ids"]) == 2


def test_ask_warns_of_an_empty_file_and_opens_the_answer(jblend, folder, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n")
    words = "ask", tmp_path / "empty.txt", "-q", "?", "--model", folder, *TINY, "--json", "--max-tokens=1"
    (_, plain, errors), (_, opened, _) = jblend(*words), jblend(*words, "--answer-start", "abc")
    assert "empty.txt is empty" in errors
    assert json.loads(opened)["usage"]["prompt_tokens"] == json.loads(plain)["usage"]["prompt_tokens"] + 3
