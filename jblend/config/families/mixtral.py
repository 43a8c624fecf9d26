"""Mixtral: a Mistral whose MLPs are mixtures of experts."""

from jblend.config.family import Family, experts, window_in_every_layer
from jblend.config.tensor_names import TensorNames

FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    options=lambda fields: experts(fields, renormalize=True),
    windows=window_in_every_layer,
    tensor_names=TensorNames(
        replaced=(
            (".block_sparse_moe.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w3.", ".up_proj."),
            (".w2.", ".down_proj."),
        )
    ),
)
