PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint

demo: $(VENV)/.core
	$(BIN)/dlmjax train --config quickstart

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not slow and not heavy"

test-slow: $(VENV)/.test $(VENV)/.baselines
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "slow or heavy"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dlmjax needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

$(VENV)/.test $(VENV)/.dev $(VENV)/.baselines: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	@touch $@
