"""Read the `quantization_config` of a config.json. Whatever we would compute wrongly is refused by name."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import gcd
from typing import Any, NamedTuple

from jblend import errors
from jblend.errors import JblendError

WHERE = "in config.json's quantization_config"
FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")  # of compressed-tensors
KINDS = {("int", 8): "int8", ("float", 8): "fp8", ("int", 4): "int4"}  # by compressed-tensors' type and num_bits
MAX_PATTERNS = 20_000
INT8_GROUPS = (64, 32)  # the first that divides a row. Stored chunks depend on this rounding, so it never changes.


class Scheme(NamedTuple):
    """One way in which a checkpoint's matrices are quantized."""

    kind: str  # "int8", "fp8" or "int4"
    block_outputs: int | None  # how many rows share a scale; None for all
    block_inputs: int | None  # and how many columns
    symmetric: bool = True

    def row_bytes(self, inputs: int) -> int:
        """Return the memory of one row of a matrix: its codes, its float32 scales and any zero points."""
        groups = inputs // gcd(self.block_inputs or inputs, inputs)
        return (inputs // 2 if self.kind == "int4" else inputs) + groups * (4 if self.symmetric else 5)


def int8_scheme(inputs: int) -> Scheme:
    """Return how `weight_dtype="int8"` rounds a matrix with this many inputs."""
    return Scheme("int8", 1, next((group for group in INT8_GROUPS if inputs % group == 0), inputs))


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint is quantized. Its tensors say which matrix has which scheme; this says what they may have."""

    schemes: tuple[Scheme, ...]
    unconverted: tuple[str, ...] = ()  # modules that stay as they were, as patterns for `fnmatch`

    def expected_scheme(self, module: str) -> Scheme | None:
        """Guess a layer's module's scheme without its tensors, for random weights and for the check of memory."""
        return None if any(fnmatchcase(module, pattern) for pattern in self.unconverted) else self.schemes[0]


def parse_quantization(raw: dict[str, Any]) -> Quantization | None:
    """Return the quantization that a config.json describes, or None if it has none."""
    table = raw.get("quantization_config")
    early_table = raw.get("compression_config")  # where the first versions of compressed-tensors wrote it
    if not table and isinstance(early_table, dict) and early_table.get("config_groups"):
        table = early_table
    if not table:
        return None
    table = _table("quantization_config in config.json", table)
    method = table.get("quant_method")
    if method is None and (table.get("load_in_8bit") or table.get("load_in_4bit")):
        method = "bitsandbytes"
    if method is None and raw.get("quantization") == table:  # MLX writes its table under both names
        method = "mlx"
    if method == "fp8":
        return _parse_fp8(table)
    if method == "compressed-tensors":
        return _parse_compressed_tensors(table)
    raise JblendError(
        f"the quantization {method!r:.60} is not supported, only 'fp8' and 'compressed-tensors'; or load the "
        'unquantized model with weight_dtype="int8"'
    )


def _parse_fp8(table: dict[str, Any]) -> Quantization:
    _require_one_of("fmt", table.get("fmt", "e4m3"), ["e4m3"])
    _require_one_of("expert_dtype", table.get("expert_dtype", "fp8"), ["fp8"])
    _require_one_of("scale_fmt", table.get("scale_fmt") or "float", ["float", "ue8m0"])
    schemes = []
    block = table.get("weight_block_size", [128, 128])  # transformers' default
    if block is not None:
        schemes.append(Scheme("fp8", *_block("weight_block_size", block)))
    if table.get("weight_block_size") is None:  # vLLM's default
        schemes.append(Scheme("fp8", None, None))
    listed = "modules_to_not_convert" if table.get("modules_to_not_convert") else "ignored_layers"
    patterns = [_wildcards(name).rstrip(".") for name in _names(listed, table.get(listed))]
    return Quantization(tuple(schemes), tuple(each for name in patterns for each in (f"*{name}", f"{name}.*")))


def _parse_compressed_tensors(table: dict[str, Any]) -> Quantization:
    if table.get("transform_config"):
        raise JblendError(f"transform_config {WHERE} is not supported: it rotates the weights")
    if table.get("moe_sparsity_config"):
        raise JblendError(f"moe_sparsity_config {WHERE} is not supported: it gives each layer its own count of experts")
    sparsity = _table(f"sparsity_config {WHERE}", table.get("sparsity_config") or {})
    _require_one_of("the sparse format", sparsity.get("format", "dense"), ["dense"])
    schemes = []
    for group in _table(f"config_groups {WHERE}", table.get("config_groups") or {}).values():
        if _table(f"each of config_groups {WHERE}", group).get("weights") is not None:
            stored_as = str(group.get("format") or table.get("format"))
            _require_one_of("format", stored_as, FORMATS)
            schemes.append(_parse_weights(_table(f"weights {WHERE}", group["weights"]), stored_as))
    if not schemes:
        raise JblendError(f"config_groups {WHERE} quantizes no weights, which is not supported")
    ignored = [
        _wildcards(name[3:] + ".*") if name[:3] == "re:" else name for name in _names("ignore", table.get("ignore"))
    ]
    return Quantization(tuple(dict.fromkeys(schemes)), tuple(ignored))


def _parse_weights(weights: dict[str, Any], stored_as: str) -> Scheme:
    """Read one of compressed-tensors' `QuantizationArgs`, with its defaults."""
    number_type = str(weights.get("type", "int")).lower()
    bits = errors.require_int(f"num_bits {WHERE}", weights.get("num_bits", 8), 1)
    kind = KINDS.get((number_type, bits))
    if kind is None:
        raise JblendError(f"{bits}-bit {number_type:.20} weights {WHERE} are not supported, only int8, FP8 and int4")
    if kind == "int4" and stored_as != "pack-quantized":
        raise JblendError(f"4-bit weights in the format {stored_as!r} are not supported, only in 'pack-quantized'")
    symmetric = errors.require_bool(f"symmetric {WHERE}", weights.get("symmetric", True))
    if not symmetric and kind != "int4":
        raise JblendError(f"asymmetric 8-bit weights {WHERE} are not supported, only asymmetric 4-bit ones")
    # "weight", or "static", changed only the order of rounding. "group" would scatter each group over its row.
    _require_one_of("actorder", weights.get("actorder") or None, [None, "weight", "static"])
    _require_one_of("the weights' dynamic", weights.get("dynamic") or False, [False])

    group_size = weights.get("group_size")
    strategy = weights.get("strategy") or (
        "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    )
    _require_one_of("strategy", strategy, ["tensor", "channel", "group", "block"])
    if strategy == "block":
        return Scheme(kind, *_block("block_structure", weights.get("block_structure")), symmetric)
    if strategy == "group":
        return Scheme(kind, 1, errors.require_int(f"group_size {WHERE}", group_size, 1), symmetric)
    return Scheme(kind, 1 if strategy == "channel" else None, None, symmetric)


def _require_one_of(name: str, value: Any, choices: Any) -> None:
    if value not in choices:
        raise JblendError(f"{name} {value!r:.60} {WHERE} is not supported, only {', '.join(map(repr, choices))}")


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise errors.invalid_value(name, "an object", value)
    return value


def _block(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise errors.invalid_value(f"{name} {WHERE}", "two sizes", value)
    return errors.require_int(f"{name} {WHERE}", value[0], 1), errors.require_int(f"{name} {WHERE}", value[1], 1)


def _names(name: str, value: Any) -> list[str]:
    value = value or []
    if not isinstance(value, list) or len(value) > MAX_PATTERNS or not all(isinstance(each, str) for each in value):
        raise errors.invalid_value(f"{name} {WHERE}", f"a list of at most {MAX_PATTERNS:,} names", value)
    return value


def _wildcards(pattern: str) -> str:
    """Turn the simple regular expressions that checkpoints use into wildcards, whose matching takes bounded time."""
    return pattern.replace("$.*", "").replace(".*", "*").replace(r"\.", ".").strip("^$")
