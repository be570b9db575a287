MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

ifneq ($(shell command -v uv),)
CREATE := uv venv --quiet --python $(PYTHON)
INSTALL := uv pip install --quiet --python $(BIN)/python
else
CREATE := $(PYTHON) -m venv
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
endif

.PHONY: run test lint test-install test-soak

run: export TREADLE_QUICKSTART_MODEL := $(MODEL)
run: $(VENV)/.product
	@$(BIN)/treadle serve "$$TREADLE_QUICKSTART_MODEL" $(FLAGS)

test: lint
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/basedpyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# Serves a model from the built wheel and from a git URL, outside the checkout.
test-install: $(VENV)/.tools
	$(BIN)/pytest --quiet tests/installs.py

# A minute of many clients and many faults.
test-soak: $(VENV)/.tools
	$(BIN)/python benchmarks/soak --minutes 1

$(BIN)/python:
	$(CREATE) $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.tools: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.product
