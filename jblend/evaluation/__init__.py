"""Measure quality and speed: `evaluate` runs a sweep, and `report` makes tables and plots of its rows."""

from jblend.evaluation.reporting import Report, report
from jblend.evaluation.sweep import evaluate

__all__ = ["Report", "evaluate", "report"]
