"""What a sequence reports besides its tokens: optional outputs, the scores of continuations, and timings."""

from collections import defaultdict

import numpy as np
from jaxtyping import Float

from jblend.messages.completion import RowDetail
from jblend.text.prompt import TokenIds


class Outputs:
    """The outputs that `Sampling` asked for. They survive a preemption."""

    __slots__ = ("details", "prompt_logprobs", "prompt_top_logprobs")

    def __init__(self) -> None:
        self.details: list[RowDetail] = []  # for each sampled token
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[dict[int, float]] = []

    def add_detail(self, detail: RowDetail) -> None:
        self.details.append(detail)

    def add_prompt_rows(self, rows: list[tuple[float, dict[int, float] | None]]) -> None:
        self.prompt_logprobs += [logprob for logprob, _ in rows]
        self.prompt_top_logprobs += [top for _, top in rows if top]


class Scoring:
    """The continuations that a sequence scores after its answer, one by one over the prompt's KV."""

    __slots__ = ("distributions", "finish_reason", "is_active", "remaining")

    def __init__(self, continuations: tuple[TokenIds | None, ...]) -> None:
        self.remaining = continuations  # those not started; None stands for the sequence's own answer
        self.is_active = False  # whether the sequence's tokens end in a continuation
        self.distributions: list[list[Float[np.ndarray, "rows vocabulary"]]] = []  # for each one, step by step
        self.finish_reason = "length"  # why the answer ended, which is reported once all are scored

    def start_next(self, answer: list[int], finish_reason: str) -> TokenIds:
        """Move on to the next continuation, and return its tokens."""
        continuations = [ids or tuple(answer) for ids in self.remaining]
        self.remaining = tuple(continuations[1:])
        self.is_active = bool(continuations[0])
        self.distributions.append([])
        self.finish_reason = finish_reason
        return continuations[0]

    def add_rows(self, distributions: Float[np.ndarray, "rows vocabulary"]) -> None:
        self.distributions[-1].append(distributions)


class Timings:
    """Where a sequence's time went, in seconds."""

    __slots__ = ("decode_seconds", "seconds", "ttft")

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # by kind of work, as in `Blend.times`
        self.decode_seconds = 0.0  # apart from those, since every token adds to it
        self.ttft: float | None = None

    def add(self, kind: str, seconds: float) -> None:
        if kind == "decode":
            self.decode_seconds += seconds
        else:
            self.seconds[kind] += seconds

    def note_load(self, seconds: float) -> None:
        """Keep the longest wait for a chunk, since loads overlap."""
        self.seconds["load"] = max(self.seconds["load"], seconds)

    def note_first_token(self, ttft: float | None) -> None:
        if self.ttft is None:
            self.ttft = ttft

    def by_kind(self) -> dict[str, float]:
        return self.seconds | ({"decode": self.decode_seconds} if self.decode_seconds else {})
