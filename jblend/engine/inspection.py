"""Look at the KV that a request has left, and at what its tokens attend to."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jblend.engine.handle import Handle
from jblend.messages.completion import Blend
from jblend.messages.plan import PageTable, mean_of_last
from jblend.text.prompt import TokenPrompt

if TYPE_CHECKING:
    from jblend.backends.runner import Runner
    from jblend.ops import KV


@dataclass(frozen=True, eq=False)
class Inspection:
    """What `Engine.inspect` returns.

    Attributes:
        prompt: The ids that the model saw. `prompt.chunk_spans` says where each document lies.
        blend: The selection: the recomputed positions, and each chunk token's score.
        kv: The prompt's blended keys (before RoPE) and values, in float32 and in host memory.
        attention: The attention that the question pays to each position of the blended KV, by layer and head.
            It is the mean over the question's tokens, or over those of `question_span`, so each row sums to 1.
            A prompt with no question has zeros.
    """

    prompt: TokenPrompt = field(repr=False)
    blend: Blend
    kv: "KV" = field(repr=False)
    attention: Float[np.ndarray, "layers heads tokens"] = field(repr=False)


class Inspector:
    """Reads the pages of a request that has ended. It is valid only inside its `Engine.inspecting` block."""

    def __init__(self, handle: Handle, pages: PageTable, runner: "Runner") -> None:
        self.handle = handle
        self._pages = pages
        self._runner = runner

    def kv(self, positions: range | np.ndarray) -> Float[np.ndarray, "layers 2 tokens kv_heads head_dim"]:
        """Return the keys (before RoPE) and the values at these positions."""
        from jblend.backends import readout  # loads jax

        return readout.read_kv(self._runner, self._pages, np.array(positions))

    def attention(self, rows: range, *counts: int) -> Float[np.ndarray, "counts layers heads context"]:
        """Return each head's attention to positions 0 to `rows.stop`, from the tokens at `rows`.

        There is a result for each of `counts`: the mean over that many of the last rows.
        The rows must lie after the documents, and may reach into the answer, short of its last token.
        Their KV is computed again, which may change its rounding, so call `kv` first.
        """
        from jblend.backends import readout  # loads jax

        request = self.handle.request
        ids = np.array([*request.prompt.ids, *self.handle.result().token_ids])
        positions = np.array(rows, np.int32)
        weights = mean_of_last(len(rows), *counts)
        by_head = readout.attention_by_head(
            self._runner, self._pages, ids[positions], positions, weights, request.adapter
        )
        return by_head[..., : rows.stop]

    def inspection(self) -> Inspection:
        """Read all that `Engine.inspect` returns."""
        from jblend.ops import KV  # loads jax

        prompt = self.handle.request.prompt
        prompt_length = len(prompt.ids)
        kv = self.kv(range(prompt_length))

        attention = self.attention(prompt.question_positions, len(prompt.question_positions))[0]
        attention = np.pad(attention, ((0, 0), (0, 0), (0, prompt_length - attention.shape[-1])))
        return Inspection(prompt, self.handle.result().blend, KV(kv[:, 0], kv[:, 1]), attention)  # type: ignore[arg-type]
