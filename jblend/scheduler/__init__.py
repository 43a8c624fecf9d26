"""Continuous batching in pure Python. The scheduler owns page ids, cache entries and selections, never bytes.

Start at loop.py: each iteration plans (planner.py, work.py), runs the back end, and commits (commit.py).
phase.py has the life of a sequence, and sequence.py its parts.
"""
