PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
OUT ?= out

.PHONY: setup demo test lint bench test-gpu

setup: .venv/.dev

demo: .venv/.runner
	$(BIN)/fusewright optimize examples/bias_swiglu.py --out $(OUT)/demo --airgap

test: .venv/.dev
	$(BIN)/python -m pytest

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.runner
	$(BIN)/python -m benchmarks.suite --apart --out $(OUT)/cpu
	$(BIN)/python -m benchmarks.cold optimize examples/bias_swiglu.py --out $(OUT)/demo

# Uses $(PYTHON) as it is, since a GPU machine has its own build of torch and Triton.
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) -m benchmarks.suite --dsl triton --batch-factor 8 --out $(OUT)/gpu

.venv/.runner: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[runner]'
	@touch $@

.venv/.dev: .venv/.runner
	$(PIP) --editable '.[runner,dev]'
	@touch $@
