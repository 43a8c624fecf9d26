"""Where a checkpoint's files disagree, jblend does as transformers and PEFT do, or refuses by name."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jblend import Engine, JblendError, Prompt
from tests import tiny

IDS = list(range(5, 25))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_scores_as_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits[0, -3:-1].log_softmax(-1)
    engine = Engine.from_pretrained(folder, **tiny.SETTINGS)
    np.testing.assert_allclose(engine.score(Prompt.from_ids((), (), IDS[:-2]), IDS[-2:]), want, atol=1e-3)
    return engine


def without(name):
    return {other: array for other, array in tiny.weights().items() if other != name}


def test_a_stored_head_wins_over_a_tied_config_and_changes_no_key(tmp_path):
    stored = assert_scores_as_transformers(tiny.save(tmp_path / "a", tie_word_embeddings=True))
    tied = assert_scores_as_transformers(tiny.save(tmp_path / "b", without(HEAD), tie_word_embeddings=True))
    assert stored.input_processor.model_key == tied.input_processor.model_key


def test_a_stored_copy_of_a_tied_head_takes_no_memory(tmp_path):
    weights = tiny.weights()
    folder = tiny.save(tmp_path, weights | {HEAD: weights[EMBEDDING].copy()}, tie_word_embeddings=True)
    assert assert_scores_as_transformers(folder).info.model.lm_head is None


def test_the_head_alone_may_stand_for_both_tied_tensors(tmp_path):
    assert_scores_as_transformers(tiny.save(tmp_path, without(EMBEDDING), tie_word_embeddings=True))


@pytest.mark.parametrize("old_shard_is_there", [False, True])
def test_the_models_file_wins_over_a_stale_index(tmp_path, old_shard_is_there):
    index = {"metadata": {}, "weight_map": dict.fromkeys(tiny.weights(), "old.safetensors")}
    (tiny.save(tmp_path) / "model.safetensors.index.json").write_text(json.dumps(index))
    if old_shard_is_there:
        save_file(tiny.weights(seed=1), tmp_path / "old.safetensors")
    assert_scores_as_transformers(tmp_path)


def test_the_file_that_the_config_names_wins_over_both(tmp_path):
    save_file(tiny.weights(seed=1), tiny.save(tmp_path, transformers_weights="named.safetensors") / "named.safetensors")
    assert_scores_as_transformers(tmp_path)


def test_an_adapter_beside_the_weights_is_not_silently_left_out(tmp_path):
    (tiny.save(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(JblendError, match=r"adapter_config\.json.*max_adapters=1"):
        Engine.from_pretrained(tmp_path)


def test_a_revision_of_a_folder_is_refused(folder):
    with pytest.raises(JblendError, match="revision picks a commit on the hub"):
        Engine.from_pretrained(folder, revision="v1")


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": ["k_proj"]},
        {"target_modules": ["q_proj", "proj"]},
        {"target_modules": r".*\.1\..*k_proj"},
        {"target_modules": r"k_proj"},
        {"target_modules": ["k_proj"], "layers_to_transform": [0, 2]},
        {"target_modules": ["k_proj"], "layers_to_transform": 1},
        {"target_modules": ["k_proj"], "exclude_modules": ["layers.1.self_attn.k_proj"]},
        {"target_modules": ["model.layers.1.self_attn.k_proj"], "layers_to_transform": [0]},
    ],
)
def test_an_adapters_tensor_is_taken_exactly_where_peft_would_take_it(new_engine, tmp_path, fields):
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    module = "model.layers.1.self_attn.k_proj"
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | fields))
    matrices = {"A": np.ones((2, 48), "f4"), "B": np.ones((32, 2), "f4")}
    tensors = {f"base_model.model.{module}.lora_{name}.weight": matrix for name, matrix in matrices.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    processor = new_engine(max_adapters=1).input_processor
    if check_target_module_exists(LoraConfig(**fields), module):
        assert list(processor.with_adapter(tmp_path).adapter.matrices) == [(1, "self_attn.k_proj")]
    else:
        with pytest.raises(
            JblendError, match=r"k_proj\.lora_A\.weight, which its adapter_config\.json does not target"
        ):
            processor.with_adapter(tmp_path)
