PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
WINDOWS ?= $(VENV)/windows
LOWEST ?= $(VENV)/lowest
OLDEST_TRANSFORMERS := 5.24.0
PYTEST := -m pytest --numprocesses 2 --dist worksteal
# The core is all but the tests of other programs, of packaging, of the verdict and of the importer's search.
NOT_CORE := ecosystem/test_libraries.py evaluation/test_verdict.py exporting/test_gguf.py importing
NOT_CORE += inspecting/test_pages.py test_install.py test_scripts.py
CORE := $(NOT_CORE:%=--ignore=tests/%)

# Two test processes with a thread each are faster than one with two.
test test-oldest test-lowest test-windows: export OMP_NUM_THREADS := 1

.PHONY: demo test test-oldest test-lowest test-windows conformance lint web-runtime

demo: $(VENV)/installed
	$(BIN)/tinygpt train --demo --out demo --overwrite

# ARGS=--everything adds the tests that need a network.
test: $(VENV)/installed-dev
	$(BIN)/python $(PYTEST) $(ARGS)

test-oldest: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/oldest transformers==$(OLDEST_TRANSFORMERS)
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/python $(PYTEST) $(CORE) $(ARGS)

# The onnx extra needs a later torch than the rest, so it has an environment of its own.
test-lowest: $(LOWEST)/core/installed $(LOWEST)/onnx/installed
	PYTHONPATH=$(CURDIR) $(LOWEST)/core/bin/python $(PYTEST) $(CORE) --ignore=tests/exporting/test_onnx.py \
		-k "not (onnx or a_missing_library or each_format or ecosystem.md)" $(ARGS)
	PYTHONPATH=$(CURDIR) $(LOWEST)/onnx/bin/python $(PYTEST) tests/exporting $(ARGS)

# Windows Python under Wine. The wheel is installed anew each time, for the processes that the tests start.
test-windows: $(WINDOWS)/installed
	$(WINDOWS)/run python -m pip install --quiet --no-deps --no-build-isolation --force-reinstall . </dev/null
	$(WINDOWS)/run python $(PYTEST) $(CORE) -k "not dask" $(ARGS) </dev/null

# These tools' own requirements clash with ours and with each other's, so they have a folder of their own.
# The second run is on the TransformerLens that pip chooses beside this package.
.PHONY: test-interpretability
test-interpretability: export OMP_NUM_THREADS := 1
test-interpretability: TOOLS := $(abspath $(VENV)/interpretability)
test-interpretability: $(VENV)/installed-dev $(VENV)/interpretability/installed
	PYTHONPATH=$(TOOLS) $(BIN)/python -m pytest tests/interpretability tests/test_docs.py -k interpretability $(ARGS)
	PYTHONPATH=$(TOOLS)/older:$(TOOLS) $(BIN)/python -m pytest tests/interpretability/test_transformer_lens.py \
		-k "own or processing or folder or entry_point" $(ARGS)

$(VENV)/interpretability/installed: tests/interpretability/requirements.txt | $(VENV)/installed-dev
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D)/older transformer-lens==4.3.0
	touch $@

conformance: $(VENV)/installed-dev
	$(BIN)/python scripts/conformance.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The playground's JavaScript libraries, for its tests and its benchmark.
export WEB_RUNTIME ?= $(abspath $(VENV)/web)
web-runtime: $(VENV)/installed
	npm install --silent --no-save --no-package-lock --ignore-scripts --prefix "$(WEB_RUNTIME)" \
		$$($(BIN)/python -c "from hf_tinygpt.exporting.formats.web_runtime import REQUIREMENTS; print(*REQUIREMENTS)")

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(LOWEST)/core/installed: WITHOUT := onnx
$(LOWEST)/%/installed: pyproject.toml .ci/lower_bounds.py
	$(PYTHON) -m venv $(@D)
	$(PYTHON) .ci/lower_bounds.py $(WITHOUT) >$(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --requirement $(@D)/requirements.txt
	touch $@

$(WINDOWS)/installed: pyproject.toml .ci/windows-setup
	.ci/windows-setup $(WINDOWS)
	$(WINDOWS)/run python -m pip install --quiet --no-compile "$(TORCH)" ".[dev]" </dev/null
	touch $@
