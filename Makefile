PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow test-gpu lint

train: .venv/installed
	$(BIN)/python train.py model=segnet_gate

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2

test-slow: .venv/installed
	$(BIN)/python -m pytest -q -n 2 -m 'slow and not gpu'

test-gpu: .venv/installed
	$(BIN)/python -m pytest -q -m gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --upgrade pip
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
