"""Learn from text alone, against full prefill: a profile by calibration, or an encoder by `train`. This loads jax."""

from jblend.learn.training import Progress, train

__all__ = ["Progress", "train"]
