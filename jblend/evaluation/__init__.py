"""Measure quality and speed. `evaluate` is the one public name."""

from jblend.evaluation.sweep import evaluate

__all__ = ["evaluate"]
