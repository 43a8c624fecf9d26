"""The encoding adapter: a LoRA that is on only while a chunk is encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jblend.config.model import ModelConfig
from jblend.errors import JblendError
from jblend.host.hashing import adapter_hash

# The fused matrices that it adapts. Without `gate_up`, the MLP keeps its fused kernel.
ADAPTED_PROJECTIONS = ("qkv", "out", "down")
MAX_RANK = 64


@dataclass(frozen=True, eq=False)
class EncodingAdapter:
    """Brings a chunk's cached KV nearer to what it would be in a prompt. It holds for one preamble only."""

    preamble: str  # its `preamble_hash`
    # By projection, as `ops.prefill` takes them: A, [layers, rank, inputs], and B, [layers, outputs, rank].
    matrices: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(repr=False)

    @classmethod
    def from_arrays(cls, preamble: str, arrays: Mapping[str, np.ndarray], config: ModelConfig) -> "EncodingAdapter":
        """Pick the matrices from a file's arrays, and check them against the model."""
        first = arrays.get("lora_a.q_proj", np.zeros(0))
        if first.ndim != 3 or not 0 < first.shape[1] <= MAX_RANK:
            raise JblendError(f"it must hold lora_a.q_proj, of a rank from 1 to {MAX_RANK}")
        matrices = {}
        for projection, shapes in matrix_shapes(config, rank=first.shape[1]).items():
            names = (f"lora_a.{projection}", f"lora_b.{projection}")
            require_shapes("it", arrays, dict(zip(names, shapes, strict=True)))
            matrices[projection] = (arrays[names[0]], arrays[names[1]])
        return cls(preamble, matrices)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The matrices, by their names in a file."""
        return {
            f"lora_{letter}.{projection}": matrix
            for projection, pair in self.matrices.items()
            for letter, matrix in zip("ab", pair, strict=True)
        }

    @property
    def rank(self) -> int:
        return self.matrices["q_proj"][0].shape[1]

    @cached_property
    def key(self) -> bytes:
        """A hash of its contents. Stored chunks are found by it, so it never changes."""
        return adapter_hash(self.preamble, self.arrays)


def require_shapes(subject: str, arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a file's arrays unless they hold finite numbers of these shapes, under these names."""
    for name, shape in shapes.items():
        if name not in arrays or arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise JblendError(f"{subject} must hold {name} as finite numbers of shape {shape}")


def matrix_shapes(config: ModelConfig, rank: int) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """Return the shapes of an encoding adapter's A and B, by projection. Experts take no adapter."""
    return {
        name.partition(".")[2]: ((config.layers, rank, inputs), (config.layers, outputs, rank))
        for fused in ADAPTED_PROJECTIONS
        for name, (outputs, inputs) in config.projections.get(fused, {}).items()
    }
