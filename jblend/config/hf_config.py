"""Read a Hugging Face config.json, as transformers 4 or 5 writes it, into a `ModelConfig`."""

from typing import Any, NamedTuple

from jblend import errors
from jblend.config.model import ModelConfig, Rope, per_layer
from jblend.errors import JblendError


class RopeParameters(NamedTuple):
    """The parameters that one type of RoPE scaling reads. Their order is part of every chunk key."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


MAX_LAYERS = 1024
ARCHITECTURES = {  # by model_type
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, dict[str, int]] = {  # what transformers assumes for an absent field
    "llama": {},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
ROPE_TYPES = {
    "default": RopeParameters(),
    "dynamic": RopeParameters(),  # the default up to max_position_embeddings; no cached chunk would survive more
    "linear": RopeParameters(("factor",)),
    "llama3": RopeParameters(("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")),
    "yarn": RopeParameters(
        required=("factor", "original_max_position_embeddings"),
        optional=("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def parse_hf_config(raw: dict[str, Any], max_model_len: int | None = None) -> ModelConfig:
    """Return the config that a config.json describes. Whatever we would compute wrongly is refused by name.

    A `max_model_len` past the stated context says that the config states the length before RoPE's scaling.
    """
    family = _supported_family(raw)
    raw = DEFAULTS[family] | raw

    def size(name: str, default: int | None = None) -> int:
        return errors.require_int(f"{name} in config.json", default if raw.get(name) is None else raw[name], 1)

    def flag(name: str) -> bool:
        return errors.require_bool(f"{name} in config.json", raw.get(name) or False)

    hidden = size("hidden_size")
    heads = size("num_attention_heads")
    stated_context = size("max_position_embeddings", default=2048)
    kv_heads = size("num_key_value_heads", default=heads)
    head_dim = size("head_dim", default=hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise JblendError(
            f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; the size must be even and "
            "the heads must divide evenly"
        )
    rope = _parse_rope(raw, stated_context)
    context = _scaled_context(stated_context, rope, max_model_len)
    layers = errors.require_int("num_hidden_layers in config.json", size("num_hidden_layers"), 1, MAX_LAYERS)
    attention_bias = family in ("llama", "qwen3") and flag("attention_bias")
    return ModelConfig(
        vocabulary=size("vocab_size"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        norm_epsilon=errors.require_finite("rms_norm_eps in config.json", raw.get("rms_norm_eps", 1e-6), 0),
        rope=rope,
        tied=flag("tie_word_embeddings"),
        attention_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and flag("mlp_bias"),
        qk_norm=family == "qwen3",
        windows=(),
    ).windowed(_window_sizes(raw, layers), sinks=0)


def _supported_family(raw: dict[str, Any]) -> str:
    """Return the `model_type`. Refuses other architectures, quantization, and options that the layer body lacks."""
    family = str(raw.get("model_type"))
    architectures = raw.get("architectures")
    if family not in ARCHITECTURES or (architectures and architectures != [ARCHITECTURES[family]]):
        name = architectures or raw.get("model_type")
        experts = ", a mixture of experts," if raw.get("num_experts") or raw.get("num_local_experts") else ""
        supported = ", ".join(ARCHITECTURES.values())
        raise JblendError(f"the architecture {name}{experts} is not supported; jblend runs {supported}")
    if raw.get("quantization_config"):
        raise JblendError("quantized checkpoints are not supported (config.json has a quantization_config)")
    for name, only_value in (("hidden_act", "silu"), ("rope_interleaved", False)):
        if raw.get(name, only_value) != only_value:
            raise JblendError(f"{name} {raw[name]!r} in config.json is not supported, only {only_value!r}")
    return family


def _parse_rope(raw: dict[str, Any], context: int) -> Rope:
    """Read RoPE's parameters. Those in its own table win over those at the top level, which win over the defaults."""
    table = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(table, dict):
        raise errors.invalid_value("the RoPE parameters in config.json", "an object", table)
    values = {"rope_theta": 10000.0, "original_max_position_embeddings": context, "partial_rotary_factor": 1}
    values |= {name: raw[name] for name in values if raw.get(name) is not None}
    values |= {name: value for name, value in table.items() if value is not None}

    kind = str(values.get("rope_type", values.get("type", "default")))
    if kind not in ROPE_TYPES:
        raise JblendError(f"the RoPE type {kind!r} is not supported, only {', '.join(ROPE_TYPES)}")
    if values["partial_rotary_factor"] != 1:
        raise JblendError(f"partial_rotary_factor {values['partial_rotary_factor']!r} is not supported, only 1")
    if "truncate" in values:
        values["truncate"] = float(errors.require_bool("RoPE's truncate in config.json", values["truncate"]))

    def number(name: str, minimum: float) -> float:
        return errors.require_finite(f"RoPE's {name} in config.json", values.get(name), minimum)

    options = [(name, number(name, minimum=1e-9)) for name in ROPE_TYPES[kind].required]
    options += [(name, number(name, minimum=0)) for name in ROPE_TYPES[kind].optional if name in values]
    return Rope("default" if kind == "dynamic" else kind, number("rope_theta", minimum=1.001), tuple(options))


def _scaled_context(context: int, rope: Rope, max_model_len: int | None) -> int:
    """Return how many positions the model reaches, given the `context` that its config states."""
    options = dict(rope.options)
    unscaled = options.get("original_max_position_embeddings", context)
    # With YaRN, many configs state only the length before scaling. With the others, the caller must say so.
    if rope.kind == "yarn" or (context <= unscaled and (max_model_len or 0) > context):
        context = max(context, int(options.get("factor", 1) * unscaled))
    if max_model_len and max_model_len > context:
        raise JblendError(f"max_model_len is {max_model_len:,}, and the model reaches only {context:,}; lower it")
    return context


def _window_sizes(raw: dict[str, Any], layers: int) -> list[int | None]:
    """Return the size of each layer's sliding window, or None where it has full attention."""
    family = raw["model_type"]
    windowed_qwen = family.startswith("qwen") and raw.get("use_sliding_window")
    size = raw.get("sliding_window") if family == "mistral" or windowed_qwen else None
    if size is not None:
        errors.require_int("sliding_window in config.json", size, 1)

    if family == "llama" or raw.get("layer_types") is None:
        first = errors.require_int("max_window_layers in config.json", raw["max_window_layers"]) if windowed_qwen else 0
        return [size if layer >= first else None for layer in range(layers)]
    layer_types = per_layer("layer_types in config.json", raw["layer_types"], layers)
    size_by_type = {"full_attention": None} | ({"sliding_attention": size} if size else {})
    errors.require_known("layer type", layer_types, size_by_type)
    return [size_by_type[layer_type] for layer_type in layer_types]
