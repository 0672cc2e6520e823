PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/runtime.stamp
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m compileall -q src tests/support
	$(BIN)/pytest --numprocesses 3

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.ping
	$(BIN)/python -m benchmarks.fan_in
	$(BIN)/python -m benchmarks.events
	$(BIN)/python -m benchmarks.drain

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("aqworker needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,monitor,otel]'
	@touch $@ .venv/runtime.stamp
