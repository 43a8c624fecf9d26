"""Content keys: equal exactly when the cached bytes would be."""

import json
from dataclasses import astuple

from jblend.config.model import ModelConfig
from jblend.host.hashing import ids_to_bytes, tagged_hash
from jblend.text.prompt import TokenIds

# Stores are found by these. A new field joins a key only where it differs from what the older models have.
KEYED = (
    "vocabulary", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_dim", "context", "norm_epsilon",
    "tied", "attention_bias", "mlp_bias",
)  # fmt: skip
DIGEST_OPENING = 4  # a digest always keeps a chunk's first tokens


def digest_size(tokens: int, share: float) -> int:
    return min(tokens, max(DIGEST_OPENING, int(tokens * share))) if share else 0


def model_key(weights: bytes, config: ModelConfig, dtype: str, kept: str | None = None) -> bytes:
    """`kept` is the dtype of cached KV, if not the model's."""
    shape = {name: getattr(config, name) for name in KEYED} | {"rope": astuple(config.rope)}
    shape |= {"windows": config.windows} if any(each.size for each in config.windows) else {}
    shape |= {"qk_norm": True} if config.qk_norm else {}
    shape |= {"out_bias": config.out_bias} if config.out_bias != config.attention_bias else {}
    dtypes = {"dtype": dtype.encode(), "kept": (kept or dtype).encode()}
    return tagged_hash(weights=weights, config=json.dumps(shape, sort_keys=True).encode(), **dtypes)


def chunk_key(model: bytes, preamble: TokenIds, ids: TokenIds, salt: str) -> bytes:
    return tagged_hash(model=model, preamble=ids_to_bytes(preamble), ids=ids_to_bytes(ids), salt=salt.encode())


def digest_key(model: bytes, instruction: TokenIds, ids: TokenIds, salt: str) -> bytes:
    return tagged_hash(model=model, instruction=ids_to_bytes(instruction), ids=ids_to_bytes(ids), salt=salt.encode())
