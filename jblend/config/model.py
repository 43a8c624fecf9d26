"""A model's shape, read from its config.json. The families differ only in these options of one layer body."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from jblend import errors
from jblend.errors import JblendError

MOST_LAYERS = 1024
QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES: dict[str, tuple[str, dict[str, int]]] = {  # the class, and what transformers assumes for an absent field
    "llama": ("LlamaForCausalLM", {}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", QWEN),
    "qwen3": ("Qwen3ForCausalLM", QWEN | {"head_dim": 128}),
}
ROPE_OPTIONS = {  # for each type, its required and its optional parameters
    "default": ((), ()),
    "dynamic": ((), ()),  # it equals the default up to max_position_embeddings, and no cached chunk survives more
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor", "original_max_position_embeddings"),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


class Window(NamedTuple):
    """A layer sees the last `size` positions and the first `sinks`; with no size, all."""

    size: int | None = None
    sinks: int = 0


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    options: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class ModelConfig:
    """All that shapes the computation, and nothing that does not."""

    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    rope: Rope
    tied: bool
    attention_bias: bool  # of queries, keys and values
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[Window, ...]  # for each layer

    @cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """Sets of layers that share a window, and so a page table. They are of one size, so any page can serve any."""
        counts = Counter(self.windows)
        size, kinds = gcd(*counts.values()), list(counts)
        ordered = sorted(range(self.layers), key=lambda layer: kinds.index(self.windows[layer]))
        return tuple(tuple(ordered[start : start + size]) for start in range(0, self.layers, size))

    @property
    def kv_numbers(self) -> int:
        """In one token's keys and values."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def projections(self) -> dict[str, dict[str, tuple[int, int]]]:
        """Each of a layer's matrices, and those of the checkpoint that it joins, as (outputs, inputs)."""
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "qkv": {f"self_attn.{name}_proj": (queries if name == "q" else keys, hidden) for name in "qkv"},
            "out": {"self_attn.o_proj": (hidden, queries)},
            "gate_up": dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (self.intermediate, hidden)),
            "down": {"mlp.down_proj": (hidden, self.intermediate)},
        }

    @cached_property
    def layer_weights(self) -> int:
        """In one layer's matrices."""
        return sum(outputs * inputs for parts in self.projections.values() for outputs, inputs in parts.values())

    def windowed(self, window: int | Sequence[int | None] | None, sinks: int | Sequence[int] | None) -> "ModelConfig":
        """With these in place of its own: each is one value for all layers, or a value for each."""
        sizes = [each.size for each in self.windows] if window is None else _per_layer("window", window, self.layers)
        windows = (
            Window(size, min(kept, self.context)) if size and size + kept < self.context else Window()
            for size, kept in zip(sizes, _per_layer("sinks", sinks or 0, self.layers), strict=True)
        )
        return replace(self, windows=tuple(windows))

    def kv_copies(self, devices: int) -> int:
        """On how many of the devices each KV head lies. Refuses a split that cannot work."""
        kv_heads = self.kv_heads
        works = lambda n: not (self.heads % n or self.intermediate % n or (kv_heads % n and n % kv_heads))
        if not works(devices):
            raise JblendError(
                f"{self.heads} heads over {kv_heads} KV heads, with an MLP of {self.intermediate:,}, cannot be split "
                f"over {devices} devices; tensor_parallel can be "
                + ", ".join(str(n) for n in range(1, self.heads + 1) if works(n))
            )
        return max(devices // kv_heads, 1)

    @staticmethod
    def parse(raw: dict[str, Any], max_model_len: int | None = None) -> "ModelConfig":
        """Read the forms of transformers 4 and 5. Whatever we would compute wrongly is refused by name.

        A `max_model_len` past the stated context says that this is the length before RoPE's scaling.
        """
        kind, assumed = FAMILIES.get(family := str(raw.get("model_type")), (None, {}))
        if kind is None or (raw.get("architectures") or [kind]) != [kind]:
            name = raw.get("architectures") or raw.get("model_type")
            experts = ", a mixture of experts," if raw.get("num_experts") or raw.get("num_local_experts") else ""
            supported = ", ".join(each for each, _ in FAMILIES.values())
            raise JblendError(f"the architecture {name}{experts} is not supported; jblend runs {supported}")
        raw = assumed | raw
        if raw.get("quantization_config"):
            raise JblendError("quantized checkpoints are not supported (config.json has a quantization_config)")
        for name, only in (("hidden_act", "silu"), ("rope_interleaved", False)):
            if raw.get(name, only) != only:
                raise JblendError(f"{name} {raw[name]!r} in config.json is not supported, only {only!r}")

        def size(name: str, default: int | None = None) -> int:
            return errors.require_int(f"{name} in config.json", default if raw.get(name) is None else raw[name], 1)

        def flag(name: str) -> bool:
            return errors.require_bool(f"{name} in config.json", raw.get(name) or False)

        hidden, heads, context = size("hidden_size"), size("num_attention_heads"), size("max_position_embeddings", 2048)
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise JblendError(f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; the size "
                              "must be even and the heads must divide evenly")  # fmt: skip
        rope = _rope(raw, context)
        options = dict(rope.options)
        unscaled = options.get("original_max_position_embeddings", context)
        # With YaRN, many configs state only the length before scaling. With the others, the caller must say so.
        if rope.kind == "yarn" or (context <= unscaled and (max_model_len or 0) > context):
            context = max(context, int(options.get("factor", 1) * unscaled))
        if max_model_len and max_model_len > context:
            raise JblendError(f"max_model_len is {max_model_len:,}, and the model reaches only {context:,}; lower it")
        layers = errors.require_int("num_hidden_layers in config.json", size("num_hidden_layers"), 1, MOST_LAYERS)
        biased = family in ("llama", "qwen3") and flag("attention_bias")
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
            attention_bias=biased or family == "qwen2",
            out_bias=biased,
            mlp_bias=family == "llama" and flag("mlp_bias"),
            qk_norm=family == "qwen3",
            windows=(),
        ).windowed(_windows(raw, layers), 0)


def _rope(raw: dict[str, Any], context: int) -> Rope:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise errors.invalid_value("the RoPE parameters in config.json", "an object", given)
    found = {"rope_theta": 10000.0, "original_max_position_embeddings": context, "partial_rotary_factor": 1}
    found |= {name: raw[name] for name in found if raw.get(name) is not None}
    found |= {name: value for name, value in given.items() if value is not None}
    kind = str(found.get("rope_type", found.get("type", "default")))
    if kind not in ROPE_OPTIONS:
        raise JblendError(f"the RoPE type {kind!r} is not supported, only {', '.join(ROPE_OPTIONS)}")
    if found["partial_rotary_factor"] != 1:
        raise JblendError(f"partial_rotary_factor {found['partial_rotary_factor']!r} is not supported, only 1")
    if "truncate" in found:
        found["truncate"] = float(errors.require_bool("RoPE's truncate in config.json", found["truncate"]))
    required, optional = ROPE_OPTIONS[kind]
    number = lambda name, least: errors.require_finite(f"RoPE's {name} in config.json", found.get(name), least)
    options = [(name, number(name, 1e-9)) for name in required]
    options += [(name, number(name, 0)) for name in optional if name in found]
    return Rope("default" if kind == "dynamic" else kind, number("rope_theta", 1.001), tuple(options))


def _windows(raw: dict[str, Any], layers: int) -> list[int | None]:
    family = raw["model_type"]
    switched_on = family.startswith("qwen") and raw.get("use_sliding_window")
    size = raw.get("sliding_window") if family == "mistral" or switched_on else None
    if size is not None:
        errors.require_int("sliding_window in config.json", size, 1)
    if family == "llama" or (kinds := raw.get("layer_types")) is None:
        first = errors.require_int("max_window_layers in config.json", raw["max_window_layers"]) if switched_on else 0
        return [size if layer >= first else None for layer in range(layers)]
    sizes = {"full_attention": None} | ({"sliding_attention": size} if size else {})
    errors.require_known("layer type", kinds := _per_layer("layer_types in config.json", kinds, layers), sizes)
    return [sizes[each] for each in kinds]


def _per_layer(name: str, given: Any, layers: int) -> tuple[Any, ...]:
    values = (given,) * layers if isinstance(given, int) else errors.require_list(name, given, "values")
    if len(values) != layers:
        raise JblendError(f"{name} has {len(values)} values, and the model has {layers} layers")
    return values
