"""Llama 2, Llama 3 and SmolLM2."""

from jblend.config.family import Family, all_biases

FAMILY = Family("llama", "LlamaForCausalLM", options=all_biases)
