"""Check and time the GPU path: compiled without a card, and run on one."""
