"""Compute the keys that cached KV is found by. Two keys are equal exactly when the cached bytes would be."""

import json
from dataclasses import astuple

from jblend.config.model import ModelConfig
from jblend.host.hashing import ids_to_bytes, tagged_hash
from jblend.text.prompt import TokenIds

# Users' stores are found by these names, so the list never changes.
# A new field of the config joins a key only where it differs from what the older models have.
KEYED_CONFIG_FIELDS = (
    "vocabulary", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_dim", "context", "norm_epsilon",
    "tied", "attention_bias", "mlp_bias",
)  # fmt: skip
DIGEST_OPENING = 4  # a digest always keeps this many of a chunk's first tokens


def digest_size(tokens: int, share: float) -> int:
    """Return how many of a chunk's tokens are in its digest: the best-ranked `share`, which is all a probe sees."""
    return min(tokens, max(DIGEST_OPENING, int(tokens * share))) if share else 0


def model_key(weights_hash: bytes, config: ModelConfig, dtype: str, cache_dtype: str | None = None) -> bytes:
    """Hash all of a model that its KV depends on. `cache_dtype` is that of cached KV, if not the model's."""
    fields = {name: getattr(config, name) for name in KEYED_CONFIG_FIELDS}
    fields["rope"] = astuple(config.rope)
    if any(window.size for window in config.windows):
        fields["windows"] = config.windows
    if config.qk_norm:
        fields["qk_norm"] = True
    if config.out_bias != config.attention_bias:
        fields["out_bias"] = config.out_bias
    fields |= config.added_options
    config_json = json.dumps(fields, sort_keys=True, default=astuple).encode()
    cache_dtype = cache_dtype or dtype
    return tagged_hash(weights=weights_hash, config=config_json, dtype=dtype.encode(), kept=cache_dtype.encode())


def chunk_key(model: bytes, preamble: TokenIds, ids: TokenIds, salt: str) -> bytes:
    """Return the key of a chunk's KV. `model` is a `model_key`."""
    return tagged_hash(model=model, preamble=ids_to_bytes(preamble), ids=ids_to_bytes(ids), salt=salt.encode())


def digest_key(model: bytes, instruction: TokenIds, ids: TokenIds, salt: str) -> bytes:
    """Return the key of the ranks that the digest pass gives a chunk's tokens."""
    queries = ids_to_bytes(instruction) or b"the last token"  # which stands in where a model has no tokenizer
    return tagged_hash(model=model, instruction=queries, ids=ids_to_bytes(ids), salt=salt.encode())
