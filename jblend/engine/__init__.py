"""The engine."""

from jblend.engine.engine import Engine, Handle

__all__ = ["Engine", "Handle"]
