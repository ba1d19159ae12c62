PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

RUNS ?= 1000
SEED ?= 0

.PHONY: demo test test-system test-frameworks chaos lint bench setup clean

demo: setup
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 3

# Needs root, micromamba, and the Debian packages that .ci/run lists.
test-system: setup
	$(BIN)/pytest -n 3 tests/system

# Needs micromamba, for Horovod.
test-frameworks: setup
	$(BIN)/python tests/frameworks/environments.py
	$(BIN)/pytest -n 2 tests/frameworks

chaos: setup
	$(BIN)/python tests/chaos/soak.py $(RUNS) $(SEED)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One benchmark alone: make bench ONLY=launch
bench: setup
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

# An editable install compiles nothing, and start-up time depends on the bytecode being there.
setup: $(VENV)/installed
	@$(BIN)/python -m compileall -q supervisor

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf $(VENV) .environments build *.egg-info
