"""`make figures` lays out what it measured, resumes, and fills every marked place of the docs."""

import json

import pytest

from scripts import speed_figures
from scripts.benchmarks import figure_tables
from scripts.benchmarks.figure_parts import MODELS, PARTS, Options


def comparison(with_llama):
    phases = {"place": 0.01, "probe": 0.02, "recompute": 0.3}
    ours = {case: {"first_token": 0.5} | phases for case in figure_tables.CASES}
    ours |= {"full prefill": {"first_token": 2, "decode": 0.05}, "ratio 0.05": {"first_token": 0.25}}
    others = {"ceiling": {"first_token": 1, "decode": 0.01}, "transformers float32": {"first_token": 4, "decode": 0.2}}
    if with_llama:
        others["llama.cpp -fa 1 float32"] = {"first_token": 3, "decode": 0.5}
        others["llama.cpp -fa 0 float32"] = {"decode": 0.1}
    return {"engine": "", "ours": ours, "others": others, "weight_bytes": 0, "logprob_gap": 0}


RESULTS = {name: ["a step: 3 ms: or so"] for name in PARTS}
RESULTS |= {name: comparison(with_llama=number < 2) for number, name in enumerate(MODELS)}


@pytest.fixture
def blocks():
    return figure_tables.make_blocks("an abacus", "by hand", RESULTS)


def test_speedups_are_over_full_prefill_and_over_the_fastest_peer_that_ran(blocks):
    assert blocks["headline"].splitlines()[-3:] == [
        "| ratio 0.15, against jblend's full prefill | 4.0x | 4.0x | 4.0x |",
        "| ratio 0.05, against the same | 8.0x | 8.0x | 8.0x |",
        "| ratio 0.15, against the fastest other engine that ran | 6.0x | 6.0x | 8.0x |",
    ]
    llama_rows = [line for line in blocks["peers"].splitlines() if "llama" in line]
    assert llama_rows == ["| llama.cpp | 682.7 | 682.7 | not run |", "| llama.cpp | 10.0 | 10.0 | not run |"]
    assert blocks["long"].splitlines()[-1] == "| a step | 3 ms: or so |"


def test_every_block_stands_once_in_the_docs_and_filling_changes_nothing_else(blocks):
    pages = [page.read_text() for page in speed_figures.PAGES]
    assert sorted(match[2] for page in pages for match in figure_tables.MARKED.finditer(page)) == sorted(blocks)
    for page in pages:
        filled = figure_tables.fill(page, blocks)
        assert "an abacus" in filled and figure_tables.MARKED.sub("", filled) == figure_tables.MARKED.sub("", page)


def test_a_run_resumes_from_the_results_of_its_own_machine_alone(tmp_path):
    for name, result in RESULTS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    assert speed_figures.measure_missing(tmp_path, Options(3, None), again=[]) == RESULTS
    assert speed_figures.results_folder("an abacus", "") != speed_figures.results_folder("a slide rule", "")
