"""Decides what each iteration does. Pure Python: it owns page ids, cache entries and selections, never bytes."""
