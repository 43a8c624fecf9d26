"""The examples in the docs run."""

import re
import shlex
import shutil
from functools import reduce
from pathlib import Path

import pytest
import typer

import jblend as jblend_package
from jblend import JblendError
from jblend.cli.main import app
from tests import tiny
from tests.cli.test_generate import TINY
from tests.learn.test_calibration import passages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ENGINE = {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"}
SMALL_SWEEP = '"models": ', f'"engine": {ENGINE}, "preambles": ["none"], "models": '
SMALLER = {
    "configs/simulate-8b-h100.toml": [("requests = 300", "requests = 4"), (r"rates = .*", "rates = [1, 40]")],
    "configs/eval-quick.toml": [
        ("timed = 1", 'timed = 1\npreambles = ["none"]'),
        (r"max_batched_tokens = .*", "\n".join(f"{name} = {value}" for name, value in ENGINE.items())),
        (r"examples = 4\nchunks = 4\nsentences = 6", "examples = 1\nchunks = 2\nsentences = 1\nfacts = 1"),
    ],
}


def run_examples(page, folder, *changes, **given):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
    for real, small in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)),
        ("21, 22, 23", "1, 2"),
        ("1000, 1110", "100, 210"),
        *changes,
    ]:
        code = code.replace(real, small)
    exec(code, names := {"__name__": __name__} | given)
    return names


@pytest.mark.parametrize("page", ["api", "batching", "decoding", "store", "detection", "guides/ratio"])
def test_the_engine_examples_blend(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(f"docs/{page}.md", folder)["done"].usage.recomputed > 0


def test_the_readme_blends_and_sweeps_its_selector(folder):
    printed = []
    names = run_examples("README.md", folder, SMALL_SWEEP, print=lambda *values: printed.append(values))
    assert names["done"].usage.recomputed > 0 and "EarlyAttention" in printed[-1][0]


def test_the_second_request_of_the_usage_guide_encodes_nothing(folder):
    short = "jblend.sample_documents()[:2]", "[text[:50] for text in jblend.sample_documents()[:2]]"
    usage = run_examples("docs/guides/no_reuse.md", folder, short)["done"].usage
    assert usage.encoded == 0 < usage.recomputed < usage.reused


def test_the_examples_of_json_and_tools_give_an_hour_and_a_call(folder):
    names = run_examples("docs/tools.md", folder)
    assert names["done"].finish_reason == "stop" and names["reply"].tool_calls[0].name == "set_lamp"


def test_the_follow_up_in_the_example_starts_from_the_blended_pages(folder):
    names = run_examples("docs/prompts.md", folder)
    assert (
        names["done"].usage.recomputed > 0 and names["follow_up"].usage.prefix_hit > names["done"].blend.chunks[-1][1]
    )


def test_the_sweep_example_measures_each_method(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = run_examples("docs/evaluation.md", folder, SMALL_SWEEP)["rows"]
    assert run_examples("docs/reports.md", folder, rows=rows)["figure"].axes and Path("paper/report.md").exists()
    assert [each["kl"] > 0 for each in rows[0]["results"]] == [False, True, True, True, True]


def test_the_hook_examples_are_swept_and_report_what_they_really_compute(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("docs/hooks.md", folder, SMALL_SWEEP)
    (row, _) = names["evaluate"](names["sweep"] | {"selectors": [names["ScaleKeys"](0.9)]}, "rows.jsonl")
    full, scaled, plain = row["results"]
    assert (scaled["selector"], scaled["ratio"], scaled["compute_share"]) == ("ScaleKeys", 0, plain["compute_share"])
    assert full["kl"] == 0 < scaled["kl"] != plain["kl"]
    shares = {(each["selector"], each["ratio"]): each["compute_share"] for each in names["rows"][0]["results"]}
    assert plain["compute_share"] < shares["AttentionMass", 0.5] < shares["AttentionMass", 0.8]
    with pytest.raises(JblendError, match="ScaleKeys"):
        names["evaluate"](names["sweep"] | {"selectors": [names["ScaleKeys"](0.8)]}, "rows.jsonl")


def test_the_task_example_asks_its_rows(folder):
    (row,) = run_examples("docs/tasks.md", folder, SMALL_SWEEP)["results"]
    assert (row["task"], row["answers"], row["results"][0]["error"]) == ("rows", ["noon"], None)


def test_the_example_by_hand_selects_what_the_reference_does(folder, reference):
    from jblend import Prompt

    names = run_examples("docs/ops.md", folder)
    ids = names["ids"]
    want = reference.blend(Prompt.from_ids(ids[:5], [ids[5:55], ids[55:105]], ids[105:]), [0], 0.15, (1, 2))
    assert names["again"][:-5].tolist() == want.selected


def commands(page):
    """Those of its shell blocks, without the word jblend."""
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S))
    lines = script.replace("\\\n", "").replace("&&", "\n").splitlines()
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


@pytest.fixture
def run_commands(jblend, folder, tmp_path, monkeypatch):
    """Runs a page's commands on the tiny model, among the files that they name, and returns what they print."""
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    for name in ("ferry.txt", "harbour.txt", "notes/ferry.txt"):
        Path(name).write_text(f"About the {name}.")
    Path("faq.csv").write_text("id,text\nprice,A ticket costs five.\n")
    Path("notes.txt").write_text("The ferry leaves at noon, and the bakery opens at six. " * 2)
    Path("more.md").write_text("\n\n".join(passages(40)))
    Path("requests.jsonl").write_text(re.search(r"```json\n(.*?)```", (ROOT / "docs/cli.md").read_text(), re.S)[1])
    guide = (ROOT / "docs/guides/ratio.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder))
    questions, sweep = re.findall(r"```(?:json|toml)\n(.*?)```", guide, re.S)
    Path("questions.jsonl").write_text(questions.strip())
    engine = "\n".join(f"{name} = {value}" for name, value in ENGINE.items())
    Path("ratios.toml").write_text(f'preambles = ["none"]\ntimed = 0\n{sweep}\nmax_tokens = 2\n[engine]\n{engine}')
    shutil.copytree(ROOT / "configs", "configs")
    for name, changes in SMALLER.items():
        text = Path(name).read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder))
        Path(name).write_text(reduce(lambda text, change: re.sub(*change, text), changes, text))
    model, short = ["--model", folder, *TINY], "--max-tokens=2"
    options = {"index": model, "calibrate": [*TINY, "--prompts=2"]}
    options |= dict.fromkeys(("ask", "generate", "explain"), (*model, short))

    def run(page):
        for words in commands(ROOT / "docs" / page):
            given = [folder if each == "MODEL" else each for each in words]
            status, out, _ = jblend(*given, *options.get(words[0], []))
            assert status == 0, words
            yield out

    return lambda page: "".join(run(page))


@pytest.mark.parametrize(
    ("pages", "written"),
    [
        ("cli.md", ["answers.jsonl", "trace.json"]),
        ("store.md", ["store"]),
        ("calibration.md", ["mine.json"]),
        ("evaluation.md reports.md", ["eval-quick.jsonl", "eval-quick-report", "explain.html"]),
        ("guides/ratio.md", ["ratios-report/report.md"]),
        ("simulation.md", ["simulate-8b-h100.png"]),
    ],
)
def test_the_commands_run_and_write_what_they_say(run_commands, pages, written):
    assert all(run_commands(page).strip() for page in pages.split())
    assert [name for name in written if not Path(name).exists()] == []


def test_every_link_leads_to_a_file_and_a_heading():
    anchor = lambda heading: re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    for page in PAGES:
        for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / path if path else page).exists(), (page, path)
            assert not heading or heading in map(anchor, re.findall(r"^#+ (.*)", target.read_text(), re.M)), page


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text()))
    pages = [*ROOT.glob("docs/**/*.md"), *ROOT.glob("docs/tutorials/*.ipynb")]
    assert {str(page.relative_to(ROOT)) for page in pages} - linked == {"docs/index.md"}


def test_the_api_reference_has_every_public_name():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.rst"))
    listed = set(re.findall(r"auto\w+:: (?:jblend\.)?(\w+)", reference))
    assert {*jblend_package.__all__, "ops", "methods", "learn", "evaluation"} - listed == set()
