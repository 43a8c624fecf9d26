"""GraniteMoE: a Granite whose MLPs are mixtures of experts, stored stacked."""

from jblend.config.families import granite
from jblend.config.family import Family, attention_biases, experts
from jblend.config.tensor_names import TensorNames

FAMILY = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    options=lambda fields: attention_biases(fields) | granite.multipliers(fields) | experts(fields, renormalize=True),
    tensor_names=TensorNames(
        replaced=(
            (".block_sparse_moe.", ".mlp."),
            (".input_linear.weight", ".experts.gate_up_proj"),
            (".output_linear.weight", ".experts.down_proj"),
            (".router.layer.", ".gate."),
            (".router.", ".gate."),
        )
    ),
)
