"""A tiny random Llama whose attention is far from flat, with a byte-level tokenizer and a chat template."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jblend import Prompt
from jblend.profiles import EncodingAdapter, KVMap, Learned, preamble_hash
from jblend.selectors.features import FEATURE_COUNT

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 264,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 320,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "eos_token_id": 2,
}
PREAMBLE = tuple(range(30, 51))
SETTINGS = {"preamble": PREAMBLE, "pages": 80, "page_size": 8, "max_sequences": 4, "max_batched_tokens": 32}
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def weights(seed=0):
    random, hidden, wide = np.random.default_rng(seed), CONFIG["hidden_size"], CONFIG["intermediate_size"]
    matrix = lambda rows, columns, gain=1: random.normal(0, gain * columns**-0.5, (rows, columns)).astype(np.float32)
    norm = lambda: random.uniform(0.5, 1.5, hidden).astype(np.float32)
    found = {"model.embed_tokens": matrix(264, hidden, 7), "model.norm": norm(), "lm_head": matrix(264, hidden, 2)}
    for index in range(CONFIG["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(96, hidden, 1.5),
            "self_attn.k_proj": matrix(32, hidden, 1.5),
            "self_attn.v_proj": matrix(32, hidden),
            "self_attn.o_proj": matrix(hidden, 96, 2),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(wide, hidden),
            "mlp.up_proj": matrix(wide, hidden),
            "mlp.down_proj": matrix(hidden, wide),
        }
        found |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value for name, value in found.items()}


def save(folder, tensors=None, tokenizer=True, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(weights() if tensors is None else tensors, folder / "model.safetensors")
    if tokenizer:
        save_tokenizer(folder)
    return folder


def save_tokenizer(folder, template=TEMPLATE):
    """One token a byte, so that an emoji takes four."""
    vocabulary = {token: id for id, token in enumerate(CONTROLS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def learned():
    """Random, so that no part of it can go unused and unnoticed."""
    random = np.random.default_rng(0)
    heads, staleness = random.uniform(0, 1, (2, 2, 6)) ** 4, random.normal(0, 0.5, FEATURE_COUNT)
    correction = random.normal(0, 0.2, (3, FEATURE_COUNT, 2, 2, 16)).astype(np.float16)
    kv_map = KVMap(*random.normal(0, 0.1, (2, 3, 2, 3, 2, 2, 16)).astype(np.float16))
    scores = heads.astype(np.float32), staleness.astype(np.float32)
    return Learned(preamble_hash(PREAMBLE), (1, 2), *scores, correction, kv_map)


def encoding_adapter(seed=0):
    """Of rank 2, and large enough to change every answer."""
    random, matrices = np.random.default_rng(seed), {}
    for name, weight in weights().items():
        projection = name.split(".")[-2]
        if projection in ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj"):
            shapes = (3, 2, weight.shape[1]), (3, len(weight), 2)
            matrices[projection] = tuple(random.normal(0, 0.15, shape).astype(np.float16) for shape in shapes)
    return EncodingAdapter(preamble_hash(PREAMBLE), matrices)


def prompt(seed, chunks=(23, 40, 9), prefix=5, question=7, **options):
    ids = lambda count, random=np.random.default_rng(seed): random.integers(3, 259, count).tolist()  # noqa: B008
    return Prompt.from_ids(ids(prefix), [ids(count) for count in chunks], ids(question), **options)
