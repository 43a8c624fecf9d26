"""Measure the engine."""
