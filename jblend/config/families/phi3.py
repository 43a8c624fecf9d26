"""Phi-3 and Phi-4: fused projections, RoPE over a part of each head, and longrope."""

from jblend.config.family import Family
from jblend.config.tensor_names import TensorNames

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    windows=lambda fields: [fields.optional_size("sliding_window")] * fields.layers,
    tensor_names=TensorNames(qkv="self_attn.qkv_proj", gate_up="mlp.gate_up_proj"),
    partial_rope=True,
    rope_aliases={"su": "longrope", "yarn": "longrope"},  # as the first configs of Phi-3 call it
)
