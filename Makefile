# `make demo` and `make test` set up what they need in .venv, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
# JAX's CUDA build, where there is an NVIDIA card.
GPU = $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/jblend demo

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q -n 2

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12 if "$(GPU)" else 11) or \
		sys.exit("jblend needs Python 3.11, and 3.12 with a GPU: make PYTHON=python3.12, or GPU= for the CPU")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.$(GPU)'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	@touch $@
