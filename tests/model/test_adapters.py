"""LoRA against peft, with blending, and in every cache."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.selectors import CacheBlend, Calibrated, FullPrefill, QCFuse
from jblend.text.preamble import REPEAT
from jblend.text.tokenizer import Tokenizer
from tests import tiny
from tests.model.test_families import SMALL, assert_blends_as, peer_logprobs
from tests.reference import Reference
from tests.test_blending import FOUR, assert_same
from tests.test_docs import run_examples

pytestmark = pytest.mark.xdist_group("adapters")
KINDS = {
    "plain": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "rslora": {"r": 8, "lora_alpha": 3, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    "patterns": {
        "r": 2,
        "target_modules": ["q_proj", "k_proj", "down_proj"],
        "rank_pattern": {"layers.1.self_attn.k_proj": 5, "k_proj": 3},
        "alpha_pattern": {r"^model\.layers\.[02]\..*": 3, "q_proj": 19},
    },
}


@pytest.fixture(scope="module")
def peers(folder, tmp_path_factory):
    """By kind, the adapter's folder and the model that peft loads from it."""
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # test_smollm2.py says why
    torch.manual_seed(0)
    base, root = lambda: AutoModelForCausalLM.from_pretrained(folder), tmp_path_factory.mktemp("adapters")
    for kind, options in KINDS.items():
        get_peft_model(base(), LoraConfig(init_lora_weights=False, **options)).save_pretrained(root / kind)
    return {None: (None, base())} | {
        kind: (root / kind, PeftModel.from_pretrained(base(), root / kind)) for kind in KINDS
    }


@pytest.fixture(scope="module")
def adaptable(folder):
    return Engine.from_pretrained(folder, **SMALL, max_adapters=3, max_adapter_rank=8, trace=1000)


@pytest.fixture
def copy(peers, tmp_path):
    return shutil.copytree(peers["plain"][0], tmp_path / "copy")


def scaled(folder, by):
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": config["lora_alpha"] * by}))
    return folder


def test_three_adapters_and_the_bare_model_in_one_batch_equal_peft(adaptable, peers):
    prompt, paths = tiny.prompt(0, (), prefix=20), [path for path, _ in peers.values()]
    answers = adaptable.generate([prompt] * 4, Sampling(12, ignore_eos=True), adapter=paths)
    for (path, peer), done in zip(peers.values(), answers, strict=True):
        want = peer_logprobs(peer, [*prompt.ids, *done.token_ids])[len(prompt.ids) - 1 : -1]
        np.testing.assert_allclose(done.logprobs, want.max(1), atol=1e-3)
        np.testing.assert_allclose(adaptable.score(prompt, done.token_ids, adapter=path), want, atol=1e-3)
    assert adaptable.stats.largest_batch == 4 and len({tuple(each.token_ids) for each in answers}) == 4


@pytest.mark.parametrize(("selector", "scoring"), [(QCFuse(0.2, digest=0.3), {}), (CacheBlend(0.3), {"drift": 1})])
def test_a_blend_with_an_adapter_is_that_of_the_merged_model(adaptable, peers, folder, selector, scoring):
    tensors, (path, peer) = tiny.weights(), peers["plain"]
    for name, module in peer.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            tensors[f"{name}.weight"] += module.get_delta_weight("default").detach().numpy()
    adaptable.add_documents(tiny.prompt(1).chunks, selector)  # the bare model's must not serve
    assert_blends_as(
        adaptable, Reference(tiny.CONFIG, tensors), selector, Tokenizer(folder).plain(REPEAT), path, **scoring
    )


def test_new_weights_under_an_old_name_miss_and_old_weights_under_a_new_name_hit(adaptable, peers, copy):
    ask = lambda adapter: adaptable.generate(tiny.prompt(2, prefix=17), FOUR, adapter=adapter)
    cold, renamed = ask(peers["plain"][0]), ask(copy)
    assert (renamed.usage.encoded, renamed.usage.prefix_hit) == (0, 16)
    assert_same(cold, renamed)
    for other in (ask(scaled(copy, 2)), ask(None)):
        assert (other.usage.encoded, other.usage.prefix_hit) == (72, 0) and other.logprobs != cold.logprobs


def test_more_adapters_than_slots_take_turns_and_compile_nothing(adaptable, copy, tmp_path):
    paths = [scaled(shutil.copytree(copy, tmp_path / str(by)), by / 7) for by in range(1, 6)]
    prompt = Prompt.from_ids([], [], [5, 6, 7, 8])
    adaptable.warmup([FullPrefill()])
    before = adaptable.stats
    together = adaptable.generate([prompt] * 5, FOUR, adapter=paths)
    assert adaptable.stats.deferred_adapter_slots > before.deferred_adapter_slots
    for path, done in reversed(list(zip(paths, together, strict=True))):
        assert_same(done, adaptable.generate(prompt, FOUR, adapter=path))
    assert (adaptable.stats.adapter_loads, adaptable.stats.compiles) == (before.adapter_loads + 7, before.compiles)


def test_warm_up_covers_the_layers_that_an_adapter_probes_in_place_of_the_learned_ones(new_engine, profile, copy):
    engine = new_engine(profile=profile, max_adapters=1, max_adapter_rank=4, max_batched_tokens=16, max_sequences=1)
    engine.warmup([Calibrated()])
    before, done = engine.stats.compiles, engine.generate(tiny.prompt(0, (12, 9)), FOUR, adapter=copy)
    assert done.usage.recomputed and engine.stats.compiles == before


def test_the_example_in_the_docs_runs(folder, peers):
    changes = [("meta-llama/Llama-3.1-8B-Instruct", str(folder)), ("=4, max_adapter_rank=16", "=3, **small")]
    changes += [("adapters/legal", str(peers["plain"][0])), ("someone/medical", str(peers["rslora"][0]))]
    changes += [("engine.generate([", "answers = engine.generate([")]
    prompts = dict.fromkeys(("prompt", "first", "second", "third"), tiny.prompt(0, (), prefix=20))
    small = SMALL | {"max_adapter_rank": 8}
    answers = run_examples("docs/adapters.md", folder, *changes, Engine=Engine, small=small, **prompts)["answers"]
    assert len({done.logprobs[0] for done in answers}) == 3


def test_the_commands_index_and_answer_with_an_adapter(jblend, adaptable, folder, copy, tmp_path):
    (text := tmp_path / "a.txt").write_text("The pier is red.")
    request = {"question": "Colour?", "documents": [{"id": "a.txt"}], "max_tokens": 4, "beams": 2}
    (lines := tmp_path / "r.jsonl").write_text(json.dumps(request | {"adapter": str(copy)}))
    settings = SMALL | {"preamble": list(tiny.PREAMBLE), "max_adapters": 3, "max_adapter_rank": 8}
    common = ["--model", folder, "--store", tmp_path / "store", *(f"--set={k}={v}" for k, v in settings.items())]
    assert jblend("index", text, "--adapter", copy, "--no-digests", *common)[0] == 0
    record = json.loads(jblend("generate", lines, *common)[1])
    want = adaptable.generate(
        Prompt(question="Colour?", documents=["The pier is red."]), Sampling(4, beams=2), adapter=copy
    )
    assert record["usage"]["encoded"] == 0 and [each["token_ids"] for each in record["answers"]] == [
        each.token_ids for each in want.answers
    ]


A = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"bias": "all"}, {}, "bias must be"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"r": 9}, {}, "raise max_adapter_rank"),
        ({"r": 3}, {}, r"has shape \(4, 64\)"),
        ({"rank_pattern": {"(": 2}}, {}, "not a regular expression"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": np.ones(1)}, "embed_tokens"),
        ({}, {A.replace(".0.", ".3."): np.ones(1)}, "layer 3 of a model of 3"),
        ({}, {A: None}, "lacks the tensor"),
        ({}, {A: np.full((4, 48), np.nan)}, "not finite"),
    ],
)
def test_an_adapter_that_would_be_applied_wrongly_is_refused_by_name(adaptable, copy, config, tensors, cause):
    settings, file = copy / "adapter_config.json", copy / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    save_file({name: each for name, each in (load_file(file) | tensors).items() if each is not None}, file)
    with pytest.raises(JblendError, match=cause):
        adaptable.submit(tiny.prompt(0), adapter=copy)


def test_an_adapter_needs_slots_and_files(engine, adaptable, copy, tmp_path):
    with pytest.raises(JblendError, match="max_adapters"):
        engine.generate(tiny.prompt(0), adapter=copy)
    for name, cause in (
        (tmp_path, "has no adapter_config"),
        (tmp_path / "gone", "neither a folder"),
        (3, "a hub name"),
    ):
        with pytest.raises(JblendError, match=cause):
            adaptable.generate(tiny.prompt(0), adapter=name)
