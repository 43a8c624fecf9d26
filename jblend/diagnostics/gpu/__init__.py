"""Check and time the GPU path: compiling.py needs no card, and check.py runs the other files' parts on one."""
