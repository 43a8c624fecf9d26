# Each target sets up what it needs in a virtual environment here, with the versions in constraints.txt.
VENV ?= .venv
# JAX's CUDA build, where there is an NVIDIA card. `make GPU=` stays on the CPU.
GPU ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')
PYTHON_312 = "$$(scripts/find_python.sh "$(CURDIR)/.venv-python")"
PYTHON ?= $(if $(GPU),$(PYTHON_312),python3)
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
# For `make kernels`: a version of jax, or "newest" for the newest that pyproject.toml allows and that has its plugin.
JAX ?= 0.11.2
KERNELS = .venv-jax-$(JAX)
# Installing compiles these.
NATIVE = $(wildcard pallas_kernels/cpu/*.cc pallas_kernels/cpu/*.h) pallas_kernels/cpu/CMakeLists.txt

# The tests start many processes, each of which would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs tutorials figures sanitize kernels

demo: $(VENV)/.installed
	$(VENV)/bin/jblend demo

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q -n 2

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Any warning fails it, such as one of a broken link.
docs: $(VENV)/.installed-docs
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/docs
	@echo "Open build/docs/index.html"

# Runs the notebooks on the real model, and saves their outputs in them.
tutorials: $(VENV)/.installed-dev
	PATH="$(abspath $(VENV))/bin:$$PATH" HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONWARNINGS=ignore:IProgress \
		jupyter execute --inplace docs/tutorials/*.ipynb

# Measures every speed figure, and rewrites the docs' tables.
figures: $(VENV)/.installed-dev
	$(VENV)/bin/python scripts/speed_figures.py

# The native kernels' tests under AddressSanitizer. It needs Linux, GCC and cmake.
# Python is not built with the sanitizer, so its runtime must be loaded first, and C++'s for it to see exceptions.
sanitize: $(VENV)/.installed-dev
	cmake -S pallas_kernels/cpu -B build/sanitize -DPython_EXECUTABLE="$(abspath $(VENV))/bin/python" \
		-DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=address'
	cmake --build build/sanitize --parallel 2
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(VENV)/bin/python -m pytest -q -n 2 --capture=sys --cpu-library=build/sanitize/libkernels.so \
		tests/kernels/test_conformance.py tests/kernels/test_native.py tests/kernels/test_experts.py \
		tests/kernels/test_quantized.py -k native

kernels: $(KERNELS)/.installed
	$(KERNELS)/bin/python scripts/compile_kernels.py $(if $(BRIEF),--brief) $(TARGETS)
	$(KERNELS)/bin/python -m pytest -q -n 2 tests/kernels tests/ops

$(VENV)/.installed: pyproject.toml constraints.txt $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.$(GPU)'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	@touch $@ $(VENV)/.installed-docs

$(VENV)/.installed-docs: $(VENV)/.installed
	$(PIP) --editable '.[docs]'
	@touch $@

# The CUDA plugin and ptxas, without the gigabytes of libraries that only a card would use.
# One command, so that the resolver passes over a jax whose plugin is not out yet. uv takes a tenth of pip's time.
$(KERNELS)/.installed: pyproject.toml $(NATIVE)
	$(PYTHON_312) -m venv $(KERNELS)
	$(KERNELS)/bin/pip install --quiet uv
	$(KERNELS)/bin/uv pip install --quiet --python $(KERNELS) --editable '.[test]' nvidia-cuda-nvcc'>=13,<14' \
		'jax[cuda13-local]$(if $(filter newest,$(JAX)),,==$(JAX))'
	@touch $@
