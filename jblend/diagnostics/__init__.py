"""Check and time an install: `jblend check`, `jblend bench` and the GPU check."""
