"""`jblend explain` with two methods, against the NumPy reference."""

import html
import re

import numpy as np
import pytest

from jblend import Prompt
from tests import tiny
from tests.cli.test_generate import TINY

DOCUMENTS = ["The ferry leaves at noon.", "The bakery opens at six."]
MINE = """
from jblend.selectors import Selector

class Late(Selector):
    def score(self, evidence):
        return evidence.positions
"""


@pytest.fixture
def explain(jblend, folder, tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path, text in zip(paths, DOCUMENTS, strict=True):
        path.write_text(text)
    options = "-q", "When?", "--system=", "--max-tokens=3", "-m", folder, "-o", tmp_path / "page.html", *TINY
    return lambda *more: jblend("explain", *paths, *options, *more)


def test_two_methods_stand_side_by_side_with_their_errors_before_and_after(explain, tmp_path, engine, reference):
    assert explain("--selector=prophetkv", "--against=prophetkv, 0.5, none")[0] == 0
    page = html.unescape((tmp_path / "page.html").read_text("utf-8"))
    sections = re.findall(r"tokens recomputed by (.*?)</h3>(.*?)</section>", page, re.S)
    assert [label for label, _ in sections] == ["prophetkv at 0.15", "prophetkv at 0.5, preamble none"] * 2
    means = [re.findall(r"([\d.]+) → ([\d.]+)", row) for row in re.findall("Mean error.*", page)]

    prompt = engine.tokenize(Prompt(system="", documents=DOCUMENTS, question="When?"))
    chunk_tokens = slice(len(prompt.prefix), -len(prompt.question))
    true = reference.blend(prompt, [5], 1).kv
    for side, (ratio, preamble) in enumerate([(0.15, tiny.PREAMBLE), (0.5, ())]):
        blends = np.stack([reference.blend(prompt, [5], each, preamble=preamble).kv for each in (0, ratio)])
        # Its axes are before and after, keys and values, layers, and tokens.
        want = np.sqrt(((blends - true[None]) ** 2).sum((4, 5)) / (true**2).sum((3, 4))[None])[..., chunk_tokens]
        shown = re.findall(r"KV error ([\d.]+) → ([\d.]+)", "".join(text for _, text in sections[side::2]))
        np.testing.assert_allclose(np.array(shown, float).T, want.mean((1, 2)), atol=2e-3)
        np.testing.assert_allclose(np.array(means, float)[:, side].T, want.mean((2, 3)), atol=2e-3)


def test_full_prefill_and_a_selector_of_ones_own_can_be_sides_and_its_name_stays_text(explain, tmp_path):
    (path := tmp_path / "<b>$^$,.py").write_text(MINE)
    assert explain("--selector=full", f"--against={path}:Late")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<b>" not in page and "&lt;b&gt;$^$,.py:Late at 0.15" in page
    assert re.search("keys</th><td>0.000 → 0.000</td>", page)


def test_an_encoders_extra_tokens_are_left_off_the_page(explain, tmp_path):
    source = "from jblend import Method, selectors\nfrom tests.test_hooks import SOFT, Wrapped\n"
    (path := tmp_path / "mine.py").write_text(source + "mine = Method(selectors.EPIC(), encoder=Wrapped(SOFT))")
    assert explain("--selector=ape", f"--against={path}:mine,0.1")[0] == 0
    counts = re.findall(r"(\d+) of (\d+) tokens recomputed", (tmp_path / "page.html").read_text("utf-8"))
    assert counts == [("0", "27"), ("3", "27"), ("0", "26"), ("2", "26")]


@pytest.mark.parametrize(
    ("against", "cause"),
    [
        ("qcfuse,half", "its ratio must be a number, not 'half'"),
        ("qcfuse,0.5,none,more", "SELECTOR[,RATIO[,PREAMBLE]]"),
        ("qcfuse,0.5,nothing", "preamble"),
        ("", "unknown selector"),
    ],
)
def test_a_bad_second_method_is_named(explain, against, cause):
    message = explain(f"--against={against}")[0]
    assert "--against: " in message and cause in message
