"""Work out the memory of a model's matrices from its config alone, whether they are quantized or not."""

from dataclasses import replace
from typing import NamedTuple

from jblend.config.model import ModelConfig
from jblend.config.quantization import int8_scheme


class WeightBytes(NamedTuple):
    """The bytes of a model's matrices. Every layer is taken to be quantized as the first is."""

    shared: int  # of one layer, without its experts
    expert: int  # of one expert; 0 in a dense model
    table: int  # of the embeddings, or of the head

    @staticmethod
    def of(config: ModelConfig, itemsize: int) -> "WeightBytes":
        """Count them. `itemsize` is the bytes of a weight that is not quantized."""

        def matrix_bytes(module: str | None, outputs: int, inputs: int) -> int:
            scheme = None
            if module and config.quantization:
                scheme = config.quantization.expected_scheme(f"model.layers.0.{module}")
            if scheme is None and config.weight_dtype:
                scheme = int8_scheme(inputs)
            return outputs * (scheme.row_bytes(inputs) if scheme else inputs * itemsize)

        modules = (each for name in config.projections for each in config.stored_projections(name).items())
        shared = sum(matrix_bytes(module, *shape) for module, shape in modules)
        table = matrix_bytes(None, config.vocabulary, config.hidden)
        if not config.experts:
            return WeightBytes(shared, 0, table)
        dense = replace(config, experts=None).projections
        mlp = dense["gate_up"] | dense["down"]
        expert = sum(matrix_bytes(module.replace("mlp.", "mlp.experts.0."), *shape) for module, shape in mlp.items())
        router = config.experts.count * config.hidden * itemsize
        return WeightBytes(shared + router, expert, table)

    def layer(self, experts: int) -> int:
        """Return the bytes of one layer with this many of its experts."""
        return self.shared + experts * self.expert
