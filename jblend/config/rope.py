"""Read the parameters of RoPE from a config.json, and find how far they let the context reach."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jblend import errors
from jblend.config.fields import ConfigFields
from jblend.config.model import Rope
from jblend.errors import JblendError

UNSCALED_CONTEXT = "original_max_position_embeddings"


class RopeParameters(NamedTuple):
    """The parameters that one type of RoPE scaling reads. Their order is part of every chunk key."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


ROPE_TYPES = {
    "default": RopeParameters(),
    "dynamic": RopeParameters(),  # the default up to max_position_embeddings; no cached chunk would survive more
    "linear": RopeParameters(("factor",)),
    "llama3": RopeParameters(("factor", "low_freq_factor", "high_freq_factor", UNSCALED_CONTEXT)),
    "yarn": RopeParameters(
        required=("factor", UNSCALED_CONTEXT),
        optional=("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": RopeParameters((UNSCALED_CONTEXT, "attention_factor")),  # and `short_factor`, which is a list
}


def rope_table(fields: ConfigFields) -> dict[str, Any]:
    """Return the table of RoPE's parameters, under the name of transformers 4 or 5."""
    return require_table(fields.get("rope_scaling") or fields.get("rope_parameters"))


def require_table(table: Any) -> dict[str, Any]:
    """Return a table of RoPE's parameters without those that are null. An absent table is empty."""
    if not isinstance(table or {}, dict):
        raise errors.invalid_value("the RoPE parameters in config.json", "an object", table)
    return {name: value for name, value in (table or {}).items() if value is not None}


def rotary_dims(fields: ConfigFields, table: dict[str, Any], may_be_partial: bool) -> int:
    """Return how many of each head's dimensions RoPE rotates."""
    factor = table.get("partial_rotary_factor", fields.get("partial_rotary_factor", 1))
    if factor != 1 and not may_be_partial:
        raise JblendError(f"partial_rotary_factor {factor!r} is not supported in this architecture, only 1")
    dims = int(fields.head_dim * errors.require_finite("partial_rotary_factor in config.json", factor, 0, 1))
    if dims % 2 or not dims:
        raise JblendError(f"partial_rotary_factor {factor!r} gives RoPE {dims} dimensions, and it needs whole pairs")
    return dims


def parse_rope(fields: ConfigFields, table: dict[str, Any], dims: int, aliases: Mapping[str, str] = {}) -> Rope:
    """Read a RoPE over `dims` dimensions. Parameters in its table win over those at the top level of the config."""
    context = fields.size("max_position_embeddings", default=2048)
    values = {"rope_theta": fields.get("rope_theta", 10000.0), UNSCALED_CONTEXT: fields.get(UNSCALED_CONTEXT, context)}
    values |= table

    kind = str(values.get("rope_type", values.get("type", "default")))
    kind = aliases.get(kind, kind)
    if kind not in ROPE_TYPES:
        raise JblendError(f"the RoPE type {kind!r} is not supported, only {', '.join(ROPE_TYPES)}")
    if "truncate" in values:
        values["truncate"] = float(errors.require_bool("RoPE's truncate in config.json", values["truncate"]))

    def number(name: str, minimum: float) -> float:
        return errors.require_finite(f"RoPE's {name} in config.json", values.get(name), minimum)

    options: list[tuple[str, Any]] = []
    if kind == "longrope":
        options.append(("short_factor", _short_factors(values.get("short_factor"), dims // 2)))
        values[UNSCALED_CONTEXT] = fields.get(UNSCALED_CONTEXT, values[UNSCALED_CONTEXT])  # here the top level wins
        unscaled = number(UNSCALED_CONTEXT, minimum=2)
        factor = number("factor", minimum=1e-9) if "factor" in values else context / unscaled
        values.setdefault("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(unscaled)))
    options += [(name, number(name, minimum=1e-9)) for name in ROPE_TYPES[kind].required]
    options += [(name, number(name, minimum=0)) for name in ROPE_TYPES[kind].optional if name in values]
    return Rope("default" if kind == "dynamic" else kind, number("rope_theta", minimum=1.001), tuple(options))


def scaled_context(context: int, rope: Rope, max_model_len: int | None) -> int:
    """Return how many positions the model reaches, given the `context` that its config states."""
    options = dict(rope.options)
    unscaled = options.get(UNSCALED_CONTEXT, context)
    reason = ""
    if rope.kind == "longrope":
        context = min(context, int(unscaled))
        reason = " before longrope changes its frequencies, and with them every cached key"
    # With YaRN, many configs state only the length before scaling. With the others, the caller must say so.
    elif rope.kind == "yarn" or (context <= unscaled and (max_model_len or 0) > context):
        context = max(context, int(options.get("factor", 1) * unscaled))
    if max_model_len and max_model_len > context:
        raise JblendError(
            f"max_model_len is {max_model_len:,}, and the model reaches only {context:,}{reason}; lower it"
        )
    return context


def _short_factors(value: Any, pairs: int) -> tuple[float, ...]:
    """Return what longrope divides each pair's frequency by, within the unscaled context."""
    name = "RoPE's short_factor in config.json"
    factors = errors.require_list(name, value, "numbers")
    if len(factors) != pairs:
        raise JblendError(f"{name} has {len(factors)} numbers, and RoPE rotates {pairs} pairs of dimensions")
    return tuple(errors.require_finite(name, factor, 1e-9) for factor in factors)
