"""The examples in the docs run."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from jblend.cli.main import app
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ENGINE = {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"}


def run_examples(page, folder, *changes):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
    for real, small in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)),
        ("21, 22, 23", "1, 2"),
        ("1000, 1110", "100, 210"),
        *changes,
    ]:
        code = code.replace(real, small)
    exec(code, names := {"__name__": __name__})
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/batching.md", "docs/decoding.md", "docs/store.md"])
def test_the_engine_examples_blend(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(page, folder)["done"].usage.recomputed > 0


def test_the_sweep_example_measures_each_method(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = '"models": ', f'"engine": {ENGINE}, "preambles": ["none"], "models": '
    rows = run_examples("docs/evaluation.md", folder, small)["rows"]
    assert [each["kl"] > 0 for each in rows[0]["results"]] == [False, True, True, True, True]


def test_the_example_by_hand_selects_what_the_reference_does(folder, reference):
    from jblend import Prompt

    names = run_examples("docs/ops.md", folder)
    ids = names["ids"]
    want = reference.blend(Prompt.from_ids(ids[:5], [ids[5:55], ids[55:105]], ids[105:]), [0], 0.15, (1, 2))
    assert names["again"][:-5].tolist() == want.selected


def commands(page):
    """Those of its shell blocks, without the word jblend."""
    lines = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("&&", "\n").splitlines()
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["jblend"]]


def test_every_command_parses_and_its_configuration_exists():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 10
    for words in found:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/"))
        command.make_context("jblend", words)


def test_the_examples_of_ask_and_generate_run(jblend, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/cli.md"
    Path("requests.jsonl").write_text(re.search(r"```json\n(.*?)```", page.read_text(), re.S)[1])
    for name in ("ferry", "harbour"):
        Path(f"{name}.txt").write_text(f"About the {name}.")
    small = [f"--set={name}={value}" for name, value in (ENGINE | {"preamble": "none"}).items()]
    assert [jblend(*words, "--model", folder, "--max-tokens=2", *small)[0] for words in commands(page)] == [0, 0]
    assert json.loads(Path("answers.jsonl").read_text())["id"] == "a"


def test_every_link_leads_to_a_file_and_a_heading():
    anchor = lambda heading: re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    for page in PAGES:
        for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / path if path else page).exists(), (page, path)
            assert not heading or heading in map(anchor, re.findall(r"^#+ (.*)", target.read_text(), re.M)), page
