"""The notebooks' code runs on a tiny model, and shows what their text says that it does."""

import json
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jblend
from tests import tiny

TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"
DOCUMENTS = jblend.sample_documents()
SMALL_ENGINE = 'preamble="none", max_batched_tokens=32'


def code_cells(notebook):
    return [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a notebook with the first characters of each sample document, and returns its variables."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plt.switch_backend("agg")
    names = {"__name__": __name__}

    def run(name, model, characters, *changes):
        monkeypatch.setattr(jblend, "sample_documents", lambda: [text[:characters] for text in DOCUMENTS])
        code = "\n".join("".join(cell["source"]) for cell in code_cells(TUTORIALS / f"{name}.ipynb"))
        for real, small in [("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)), *changes]:
            assert real in code
            code = code.replace(real, small)
        exec(code, names)
        return names

    yield run
    plt.close("all")
    if "server" in names:
        names["server"].kill()


def test_a_first_blend_marks_its_recomputed_tokens_and_is_exact_at_ratio_1(run, folder):
    names = run("first_blend", folder, 16, ("prefix_cache=False", f"prefix_cache=False, {SMALL_ENGINE}"))
    usage = names["blended"].usage
    assert usage.encoded == 0 and usage.recomputed == int(0.15 * (usage.reused + usage.recomputed))
    marked = [position for position, piece in enumerate(names["pieces"], names["start"]) if "<mark>" in piece]
    assert marked == [position for position in names["recomputed"] if names["start"] <= position < names["stop"]]
    assert abs(names["kl"]) < 1e-5


def test_a_method_of_your_own_is_swept_and_plotted(run, folder):
    smaller = [("in questions\n", "in questions[:2]\n"), ("[0.05, 0.15, 0.3]", "[0.15]"), (": 128}", ": 32}")]
    names = run("own_method", folder, 20, *smaller, ("neutral", "none"), ('"timed"', '"preambles": ["none"], "timed"'))
    kls = {each["selector"]: each["kl"] for each in names["results"][0]["results"]}
    assert 0 < kls["phrases"] != kls["single tokens"] and "phrases" in names["made"].markdown


def test_training_through_a_blend_lowers_its_loss_and_changes_the_engines_answer(run, folder):
    smaller = [("3, 48, 16", "3, 16, 8"), ("range(16)", "range(2)"), ("STEPS = 48", "STEPS = 8")]
    names = run("training", folder, 30, *smaller, ('MODEL, preamble="none"', f"MODEL, {SMALL_ENGINE}"))
    trained, untrained = names["factors"], names["jnp"].ones_like(names["factors"])
    for example in names["training_set"]:
        assert names["loss"](trained, names["model"], example) < names["loss"](untrained, names["model"], example)
    assert names["kls"]["with the factors"] != names["kls"]["plain reuse"]


def test_an_existing_application_reuses_its_passages_unless_it_changes_them(run, tmp_path):
    model = tiny.save(tmp_path / "long", max_position_embeddings=512)
    small = ', "--set", "preamble=none", "--set", "max_batched_tokens=32"]'
    changes = [("600] for text in texts for start in (0, 300)", "60] for text in texts for start in (10,)")]
    changes += [("k=8", "k=2"), ("width=40", "width=10"), ('"--no-digests"]', f'"--no-digests"{small}')]
    names = run("existing_app", model, 80, *changes, ('"prefix_cache=false"]', f'"prefix_cache=false"{small}'))
    found, missed, marked = (names[reply].usage.prompt_tokens_breakdown for reply in ("reply", "missed", "marked"))
    assert found["reused"] + found["recomputed"] >= 120 and missed["reused"] == 0 < marked["reused"]
    assert found["encoded"] == marked["encoded"] == 0


@pytest.mark.parametrize("notebook", sorted(TUTORIALS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_as_it_ran_with_no_error_or_warning(notebook):
    cells = code_cells(notebook)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [each for each in outputs if each["output_type"] == "error" or each.get("name") == "stderr"] == []
