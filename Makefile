PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-system lint bench setup clean

demo: setup
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 3

# Needs root, and Debian's systemd, dbus-daemon and procps.
test-system: setup
	$(BIN)/pytest tests/system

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
	rm -rf $(VENV) build *.egg-info
