PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
OLDEST_TRANSFORMERS := 5.24.0
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
NOT_CORE := ecosystem/test_libraries.py evaluation/test_verdict.py exporting/test_gguf.py importing
NOT_CORE += test_install.py test_scripts.py

# Two test processes with a thread each are faster than one with two.
test test-oldest: export OMP_NUM_THREADS := 1

.PHONY: demo test test-oldest conformance lint

demo: $(VENV)/installed
	$(BIN)/tinygpt train --demo --out demo --overwrite

# ARGS=--everything adds the tests that need a network.
test: $(VENV)/installed-dev
	$(PYTEST) $(ARGS)

# The core is all but the tests of other programs, of packaging, of the verdict and of the importer's search.
test-oldest: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/oldest transformers==$(OLDEST_TRANSFORMERS)
	PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) $(NOT_CORE:%=--ignore=tests/%) $(ARGS)

conformance: $(VENV)/installed-dev
	$(BIN)/python scripts/conformance.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
