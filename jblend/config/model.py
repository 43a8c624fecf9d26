"""A model's shape. The supported families differ only in these options of one layer body."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from jblend import errors
from jblend.config.quantization import Quantization
from jblend.config.tensor_names import TensorNames
from jblend.errors import JblendError


class Window(NamedTuple):
    """A layer's sliding window: it attends to the last `size` positions and the first `sinks`. With no size, to all."""

    size: int | None = None
    sinks: int = 0


@dataclass(frozen=True)
class Rope:
    """The parameters of rotary position embeddings."""

    kind: str  # the scaling: "default", "linear", "llama3", "yarn" or "longrope"
    theta: float
    options: tuple[tuple[str, Any], ...] = ()  # the scaling's parameters, by their names in config.json


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, in place of each layer's MLP. `ModelConfig.intermediate` is the size of one."""

    count: int
    active: int  # how many each token goes to
    renormalize: bool  # the softmax is over the active ones, and not over all


@dataclass(frozen=True)
class ModelConfig:
    """All that shapes the model's computation, and nothing else. Chunk keys and profiles spell its fields by name."""

    vocabulary: int  # vocab_size
    hidden: int  # hidden_size
    intermediate: int  # intermediate_size
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # max_position_embeddings, after any RoPE scaling
    norm_epsilon: float
    rope: Rope  # of every layer, unless there are `layer_ropes`
    tied: bool  # tie_word_embeddings
    attention_bias: bool  # of queries, keys and values
    out_bias: bool  # of attention's output projection
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[Window, ...]  # for each layer

    # The defaults from here on are Llama's, and never change: see `added_options`.
    layer_ropes: tuple[Rope | None, ...] = ()  # for each layer, where they differ; None is a layer without RoPE
    unrotated_dims: int = 0  # RoPE leaves this many of each head's last dimensions as they are
    input_norms: bool = True  # before attention and before the MLP
    output_norms: bool = False  # after each of them, before the residual sum
    qk_norm_spans_heads: bool = False  # one norm over all heads, and not one over each
    norm_offset: float = 0.0  # added to the weights of every norm
    activation: str = "silu"  # of the MLP's gate; or "gelu_tanh"
    embedding_multiplier: float = 1.0
    query_multiplier: float = 1.0  # attention's scale, over the 1 / sqrt(head_dim) that every kernel applies
    residual_multiplier: float = 1.0  # of what attention and the MLP add to the residual stream
    logits_multiplier: float = 1.0
    experts: Experts | None = None
    overflows_float16: bool = field(default=False, metadata={"keyed": False})
    tensor_names: TensorNames = field(default=TensorNames(), metadata={"keyed": False})
    quantization: Quantization | None = None  # the checkpoint's own
    weight_dtype: str | None = None  # the setting: what the other matrices are rounded to as they load

    @staticmethod
    def parse(raw: dict[str, Any], max_model_len: int | None = None) -> "ModelConfig":
        """Read the contents of a Hugging Face config.json; see `parse_hf_config`."""
        from jblend.config.hf_config import parse_hf_config  # which imports this file

        return parse_hf_config(raw, max_model_len)

    @property
    def added_options(self) -> dict[str, Any]:
        """The fields that have a default, differ from it and shape the computation.

        Only these join a key, so a new option leaves the keys of the models without it as they were.
        """
        keyed = [each for each in fields(self) if each.default is not MISSING and each.metadata.get("keyed", True)]
        return {each.name: getattr(self, each.name) for each in keyed if getattr(self, each.name) != each.default}

    @cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The layers, in groups that share a window and so a page table. Without windows, all are in one group.

        The groups are of one size, so that any page can serve any of them.
        """
        layer_counts = Counter(self.windows)
        group_size = gcd(*layer_counts.values())
        distinct_windows = list(layer_counts)
        by_window = sorted(range(self.layers), key=lambda layer: distinct_windows.index(self.windows[layer]))
        return tuple(tuple(by_window[start : start + group_size]) for start in range(0, self.layers, group_size))

    @property
    def kv_numbers(self) -> int:
        """How many numbers one token's keys and values hold, in all layers."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def projections(self) -> dict[str, dict[str, tuple[int, int]]]:
        """For each fused matrix of a layer, its parts by Llama's names, with their (outputs, inputs)."""
        q_size = self.heads * self.head_dim
        kv_size = self.kv_heads * self.head_dim
        attention = {
            "qkv": {f"self_attn.{name}_proj": (q_size if name == "q" else kv_size, self.hidden) for name in "qkv"},
            "out": {"self_attn.o_proj": (self.hidden, q_size)},
        }
        if self.experts:  # they are multiplied apart, and take no adapters
            return attention
        return attention | {
            "gate_up": dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (self.intermediate, self.hidden)),
            "down": {"mlp.down_proj": (self.hidden, self.intermediate)},
        }

    def stored_projections(self, projection: str) -> dict[str, tuple[int, int]]:
        """Return the checkpoint's matrices for one of `projections`: its parts, or one if they are stored fused."""
        parts = self.projections[projection]
        fused_name = {"qkv": self.tensor_names.qkv, "gate_up": self.tensor_names.gate_up}.get(projection)
        if fused_name is None:
            return parts
        return {fused_name: (sum(outputs for outputs, _ in parts.values()), self.hidden)}

    @cached_property
    def layer_weights(self) -> int:
        """How many parameters of a layer's matrices one token is multiplied by. Only its active experts count."""
        return self.layer_weights_with(self.experts.active if self.experts else 0)

    @property
    def stored_layer_weights(self) -> int:
        """How many parameters one layer's matrices hold, with all its experts."""
        return self.layer_weights_with(self.experts.count if self.experts else 0)

    def layer_weights_with(self, experts: int) -> int:
        """Return how many parameters a layer's matrices hold, with its router and this many of its experts."""
        projected = sum(outputs * inputs for parts in self.projections.values() for outputs, inputs in parts.values())
        router = self.experts.count * self.hidden if self.experts else 0
        return projected + router + experts * 3 * self.hidden * self.intermediate

    def windowed(self, window: int | Sequence[int | None] | None, sinks: int | Sequence[int] | None) -> "ModelConfig":
        """Return a copy with these windows and sinks. Each is one value for all layers, or a value for each.

        A `window` of None keeps the config's own sizes. A window that covers the whole context is dropped.
        """
        sizes = per_layer("window", [own.size for own in self.windows] if window is None else window, self.layers)
        windows = (
            Window(size, min(sink_count, self.context)) if size and size + sink_count < self.context else Window()
            for size, sink_count in zip(sizes, per_layer("sinks", sinks or 0, self.layers), strict=True)
        )
        return replace(self, windows=tuple(windows))

    def kv_copies(self, devices: int) -> int:
        """Return how many devices hold each KV head under tensor parallelism. Refuses a split that cannot work."""
        if not self._splits_over(devices):
            choices = ", ".join(str(count) for count in range(1, self.heads + 1) if self._splits_over(count))
            raise JblendError(
                f"{self.heads} heads over {self.kv_heads} KV heads, with an MLP of {self.intermediate:,}, cannot be "
                f"split over {devices} devices; tensor_parallel can be {choices}"
            )
        return max(devices // self.kv_heads, 1)

    def _splits_over(self, devices: int) -> bool:
        kv_heads_split_or_copy = self.kv_heads % devices == 0 or devices % self.kv_heads == 0
        return self.heads % devices == 0 and self.intermediate % devices == 0 and kv_heads_split_or_copy


def per_layer(name: str, value: Any, layers: int) -> tuple[Any, ...]:
    """Return a value for each layer: an int is repeated, and a list must be of the right length."""
    values = (value,) * layers if isinstance(value, int) else errors.require_list(name, value, "values")
    if len(values) != layers:
        raise JblendError(f"{name} has {len(values)} values, and the model has {layers} layers")
    return values
