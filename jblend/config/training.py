"""The settings of a training run."""

from dataclasses import dataclass

from jblend import errors

CHECKPOINT_EVERY = 10  # steps, by default
MAX_STEPS = 1_000_000
MAX_BATCH_SIZE = 1024
MAX_ANSWER_TOKENS = 512


@dataclass(frozen=True)
class TrainingSettings:
    """The numbers that a run's result depends on. `learn.train` describes them."""

    steps: int = 200
    batch_size: int = 1
    learning_rate: float = 5e-4
    answer_tokens: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        checked = {
            "steps": errors.require_int("steps", self.steps, 1, MAX_STEPS),
            "batch_size": errors.require_int("batch_size", self.batch_size, 1, MAX_BATCH_SIZE),
            "learning_rate": errors.require_positive("learning_rate", self.learning_rate),
            "answer_tokens": errors.require_int("answer_tokens", self.answer_tokens, 1, MAX_ANSWER_TOKENS),
            "seed": errors.require_int("seed", self.seed),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
