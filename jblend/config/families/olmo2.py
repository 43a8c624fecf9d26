"""OLMo 2: norms after attention and the MLP and none before, and one norm over all heads' queries or keys."""

from jblend.config.family import Family, attention_biases

NORMS = {"input_norms": False, "output_norms": True, "qk_norm": True, "qk_norm_spans_heads": True}

FAMILY = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    options=lambda fields: attention_biases(fields) | NORMS,
)
