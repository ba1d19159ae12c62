PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

RUNS ?= 1000
SEED ?= 0
TESTS = tests/unit tests/process tests/differential tests/system

.PHONY: demo test test-sweeps test-system test-frameworks test-versions test-gpu chaos lint bench setup clean

demo: setup
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 3 -m 'not sweep'

# Needs root, for the launch lines. A part of it: make test-sweeps TESTS=tests/process
test-sweeps: setup
	$(BIN)/pytest -n 3 -m sweep $(TESTS)

# Needs root, micromamba, and the Debian packages that .ci/run lists.
test-system: setup
	$(BIN)/pytest -n 3 -m 'not sweep' tests/system

# Needs micromamba, for Horovod.
test-frameworks: setup
	$(BIN)/python tests/frameworks/environments.py
	$(BIN)/pytest -n 2 tests/frameworks

# Needs micromamba, for other Pythons. A part of it: make test-versions ONLY=torch-2.4 ARGS='-x tests/process/warm'
test-versions:
	$(PYTHON) tests/versions/run_on_versions.py $(addprefix --only=,$(ONLY)) $(ARGS)

# Needs one idle NVIDIA GPU. It uses the torch of PYTHON if that is a CUDA build, and otherwise installs one.
test-gpu:
	$(PYTHON) tests/gpu/run_on_gpu.py $(ARGS)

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
