PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-packaging lint

demo: .venv/.runtime
	@sh examples/demo.sh

# Three workers, since most tests wait on other processes.
test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile -m "not packaging"

test-packaging: .venv/.dev
	$(BIN)/pytest -n 2 -m packaging

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@
