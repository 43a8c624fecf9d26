"""The inputs from which release 03cfd6c made the files in v1. They use public names alone."""

import json

import numpy as np
from safetensors.numpy import save_file

from jblend import Engine, Prompt, Sampling, selectors
from tests import tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
QWEN = lambda version: {"model_type": f"qwen{version}", "architectures": [f"Qwen{version}ForCausalLM"]}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 64}
# Changes to the tiny config; its window and sinks; its dtype and that of cached KV.
MODELS = {
    "llama": ({}, (None, None), ("float32", None)),
    "16 bits": ({}, (None, None), ("bfloat16", None)),
    "8-bit KV": ({}, (None, None), ("bfloat16", "int8")),
    "biases": (
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        (None, None),
        ("float32", None),
    ),
    "llama3 rope": ({"rope_scaling": LLAMA3}, (None, None), ("float32", None)),
    "linear rope": ({"rope_scaling": {"type": "linear", "factor": 2}}, (None, None), ("float32", None)),
    "yarn": ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16}}, (None, None), ("float32", None)),
    "windows": ({}, ([32, None, 16], 4), ("float32", None)),
    "mistral": (MISTRAL, (None, None), ("float32", None)),
    "qwen2": (QWEN(2), (None, None), ("float32", None)),
    "qwen3": (QWEN(3), (None, None), ("float32", None)),
}

# Later chunks repeat tokens and pairs of earlier ones, and start in each band of depth.
_IDS = [3 + number**2 * 37 % 4990 for number in range(400)]
FEATURES_PROMPT = Prompt.from_ids([1] * 30, [_IDS[:60], _IDS[40:200], [], _IDS[::-1] * 2, _IDS[:9]], [2])
CONTINUES = [False, True, False, False, True]
FEATURES_ROWS = [0, 1, 7, 59, 60, 61, 79, 85, 220, 221, 500, 700, 1020, 1028]

SWEEP = {
    "models": ["tiny"],
    "tasks": [{"generator": "needles", "examples": 2, "chunks": 2, "sentences": 1, "facts": 1, "max_tokens": 3}],
    "selectors": ["default", "qcfuse", {"name": "cacheblend", "by": "keys"}],
    "ratios": [0.3],
    "preambles": [list(tiny.PREAMBLE), "none"],
    "timed": 1,
    "engine": {name: value for name, value in tiny.SETTINGS.items() if name != "preamble"},
}

_ASKED = {"documents": ["The ferry leaves at noon.", "The bakery opens at six."], "question": "When?", "max_tokens": 3}
REQUESTS = "".join(
    json.dumps(_ASKED | more) + "\n" for more in ({"id": "a"}, {"n": 2, "temperature": 1, "seed": 5, "top_logprobs": 1})
)


def generate_options(profile):
    return [f"--set={name}={json.dumps(value)}" for name, value in (tiny.SETTINGS | {"profile": str(profile)}).items()]


def stored_keys(model, folder):
    """The names of the files that one document gets in a store: as it is, with a salt, and with an adapter."""
    (adapter := folder / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight".format
    matrices = {name("A"): np.arange(96, dtype="f4").reshape(2, 48) / 64, name("B"): np.ones((32, 2), "f4")}
    save_file(matrices, adapter / "adapter_model.safetensors")
    engine = Engine.from_pretrained(model, **tiny.SETTINGS | {"preamble": None}, max_adapters=1, store=folder / "keys")
    for options in ({}, {"cache_salt": "tenant"}, {"adapter": adapter}):
        engine.add_documents(["The ferry leaves at noon."], **options)
    return sorted(path.stem for path in (folder / "keys").glob("chunks/*/*"))


def traced(model, digest):
    """The trace of three requests in a pool so small that one is preempted."""
    engine = Engine.from_pretrained(model, **tiny.SETTINGS | {"pages": 7, "trace": 100})
    qcfuse = selectors.QCFuse(0.3, digest)
    for seed, selector in enumerate((qcfuse, selectors.FullPrefill(), selectors.CacheBlend(0.3))):
        engine.submit(tiny.prompt(seed, (8, 6), 5, 4), Sampling(5, ignore_eos=True), selector)
    engine.run()
    return engine.trace
