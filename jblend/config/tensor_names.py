"""What a family's checkpoints call their tensors."""

from typing import NamedTuple


class TensorNames(NamedTuple):
    """The names of a layer's modules, after "model.layers.N.", and how stored names differ. By default, Llama's."""

    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    attention_output_norm: str = "post_attention_layernorm"  # this and the next only with `ModelConfig.output_norms`
    mlp_output_norm: str = "post_feedforward_layernorm"
    qkv: str | None = None  # where the checkpoint has already fused q_proj, k_proj and v_proj, in that order
    gate_up: str | None = None  # the same for gate_proj and up_proj
    renamed: tuple[tuple[str, str], ...] = ()  # how a stored name may begin, and what stands for that in Llama's
    replaced: tuple[tuple[str, str], ...] = ()  # the same for any part of a name, each in turn; experts go by Qwen3's
    skipped: tuple[str, ...] = ()  # how the names begin of tensors that are no part of the text model

    def standard(self, stored: str) -> str | None:
        """Return the name that a stored tensor has in a checkpoint of the text model alone, or None if it has none."""
        if stored.startswith(self.skipped):
            return None
        for part, replacement in self.replaced:
            stored = stored.replace(part, replacement)
        for prefix, replacement in self.renamed:
            if stored.startswith(prefix):
                return replacement + stored.removeprefix(prefix)
        return stored
