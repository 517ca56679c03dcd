PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA := $(VENV)/gpu-compiler
WITH_CUDA := PYTHONPATH=$(CUDA) JAX_PLATFORMS=cpu XLA_FLAGS=--xla_gpu_cuda_data_dir=$(CUDA)/nvidia/cuda_nvcc
INTO_CUDA := $(BIN)/pip install --quiet --target $(CUDA)
version_of = $$(PYTHONPATH=$(CUDA) $(BIN)/python -c 'import importlib.metadata as m; print(m.version("$(1)"))')
# A library's new deprecation should not fail a fresh clone. CI empties this, and so fails on it.
ALLOWED_WARNINGS ?= -W ignore::DeprecationWarning -W ignore::PendingDeprecationWarning -W ignore::FutureWarning
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ALLOWED_WARNINGS)

.PHONY: demo test test-slow test-experiments test-gpu-compile test-install projection lint

demo: $(VENV)/.with-package
	$(BIN)/ncf train --out runs/demo-shop
	$(BIN)/ncf recommend runs/demo-shop --users u1 u2 -k 5 --keep-seen --explain

test: $(VENV)/.with-test
	$(PYTEST) -m 'not slow and not experiments and not gpu_compile' $(TESTS)

test-slow: $(VENV)/.with-test
	$(PYTEST) -m 'slow and not experiments' $(TESTS)

test-experiments: $(VENV)/.with-test
	$(PYTEST) -m experiments

test-gpu-compile: $(VENV)/.with-test $(CUDA)/.installed
	$(WITH_CUDA) $(PYTEST) tests/gpu $(TESTS)

# What `pip install .` gives, without extras and away from the checkout.
test-install:
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && $(PYTHON) -m venv "$$folder/venv" && \
	"$$folder/venv/bin/pip" install --quiet . && cd "$$folder" && \
	env -u PYTHONPATH PATH="$$folder/venv/bin:$$PATH" sh "$(CURDIR)/tests/install.sh"

projection: $(VENV)/.with-test $(CUDA)/.installed
	$(WITH_CUDA) $(BIN)/python tests/gpu/projection.py

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ncf_jax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# JAX's CUDA plugin and ptxas, for Linux. They stay apart from the rest, where JAX would look for a card. The
# plugin can lag behind JAX, so the folder gets the newest one up to the environment's JAX, and then a JAX to match.
$(CUDA)/.installed: $(VENV)/.with-test
	rm -rf $(CUDA)
	$(INTO_CUDA) "jax-cuda12-plugin<=$(call version_of,jaxlib)" nvidia-cuda-nvcc-cu12
	version=$(call version_of,jax-cuda12-plugin) && $(INTO_CUDA) --no-deps jax==$$version jaxlib==$$version
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter package,$*),,[$*])'
	@touch $@
