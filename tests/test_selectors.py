"""The budget, the top-k, the profiles and the content keys."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jblend import Prompt
from jblend.config.model import ModelConfig
from jblend.host.hashing import tagged_hash
from jblend.profiles import Profile, shipped_profile
from jblend.selectors import Evidence, ProphetKV
from jblend.selectors.base import budget
from jblend.selectors.features import FEATURE_COUNT, features
from jblend.selectors.selecting import select
from jblend.store.keys import chunk_key, digest_key, model_key
from tests import tiny


@pytest.mark.parametrize(
    ("tokens", "ratio", "want"),
    [(100, 0, 0), (100, -1, 0), (100, 1e-9, 1), (100, 0.159, 15), (100, 0.999, 99), (100, 1e308, 100), (0, 0.5, 0)],
)
def test_any_positive_ratio_buys_at_least_one_token(tokens, ratio, want):
    assert budget(tokens, ratio) == want


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.floats(0, 1))
def test_the_best_scores_are_chosen_with_ties_by_position(scores, ratio):
    zeros = np.zeros(len(scores), int)
    chosen = select(ProphetKV(ratio), Evidence(zeros, [(0, len(scores))], np.array(scores, float)))[0].tolist()
    assert chosen == sorted(set(chosen)) and len(chosen) == budget(len(scores), ratio)
    assert all((scores[i], -i) > (scores[j], -j) for i in chosen for j in range(len(scores)) if j not in chosen)


@given(st.lists(st.lists(st.integers(90, 94), max_size=8), min_size=1, max_size=5).filter(any), st.integers(0, 2000))
def test_features_place_each_token_and_mark_what_only_earlier_chunks_hold(chunks, prefix):
    continues = [index % 2 == 1 for index in range(len(chunks))]
    found = features(Prompt.from_ids([1] * prefix, chunks, [2]), continues, 100)
    tokens = [(index, offset, id) for index, chunk in enumerate(chunks) for offset, id in enumerate(chunk)]
    assert found.shape == (len(tokens), FEATURE_COUNT)
    np.testing.assert_allclose(found[:, :4].sum(1), 1, rtol=1e-5)
    for row, (index, offset, id) in zip(found, tokens, strict=True):
        assert row[4] + row[7] == pytest.approx(np.exp(-offset / 2), rel=1e-5)
        assert row[13] == continues[index]
        assert (row[16] > 0) == (id not in chunks[index][:offset] and any(id in each for each in chunks[:index]))


def test_a_profile_is_matched_by_the_config():
    shape = dict(
        hidden_size=960, intermediate_size=2560, num_attention_heads=15, num_key_value_heads=5, vocab_size=49152
    )
    smol = ModelConfig.parse(shape | {"model_type": "llama", "num_hidden_layers": 32, "rope_theta": 1e5})
    assert shipped_profile(smol) == Profile((20, 23, 17))  # other weights get nothing learned
    assert shipped_profile(replace(smol, layers=4)) == Profile((0, 1, 2, 3))


@pytest.mark.parametrize("name", ["smollm2-135m", "smollm2-360m", "smollm2-1.7b", "granite-3.1-1b-a400m"])
def test_a_shipped_profile_opens_whole_for_its_own_weights(name):
    table = json.loads((Path(__file__).parents[1] / f"jblend/profiles/{name}.json").read_text())
    fields = {"layers": "num_hidden_layers", "hidden": "hidden_size", "intermediate": "intermediate_size"}
    fields |= {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "vocabulary": "vocab_size"}
    sizes = {fields.get(field, field): value for field, value in table["matches"].items()}
    learned = shipped_profile(
        ModelConfig.parse(sizes | {"model_type": "llama"}), bytes.fromhex(table["learned"]["weights"])
    ).learned
    assert list(learned.layers) == table["learned"]["layers"]
    assert (learned.kv_map is not None) == (table["version"] == 2)


def test_everything_that_shapes_kv_changes_the_key():
    config = ModelConfig.parse(tiny.CONFIG)
    other = replace(config, rope=replace(config.rope, theta=1e4))
    models = [(b"w", config, "float32"), (b"x", config, "float32"), (b"w", other, "float32"), (b"w", config, "float16")]
    parts = [((1,), (2, 3), ""), ((1, 2), (3,), ""), ((), (1, 2, 3), ""), ((1,), (3, 2), ""), ((1,), (2, 3), "salt")]
    assert len({key(model_key(*m), *p) for key in (chunk_key, digest_key) for m in models for p in parts}) == 40
    assert tagged_hash(a=b"ab", b=b"c") != tagged_hash(a=b"a", b=b"bc")
