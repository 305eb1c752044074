PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
OUT ?= out

.PHONY: setup demo test test-containers test-local-model test-web lint bench bench-verifier bench-bus bench-models bench-api test-gpu

setup: .venv/.dev

demo: .venv/.runner
	$(BIN)/fusewright optimize examples/bias_swiglu.py --out $(OUT)/demo --airgap

test: .venv/.dev
	$(BIN)/python -m pytest -m 'not containers and not slow and not web' --numprocesses auto --maxprocesses 4 --dist loadfile

# Needs a Docker engine. The bus's tests run again here, on Redis's own image.
test-containers: .venv/.dev
	docker compose pull --quiet --policy missing redis
	$(BIN)/python -m pytest tests/test_compose.py tests/test_bus.py

# Needs Chromium on PATH.
test-web: .venv/.dev
	$(BIN)/python -m pytest -m web

# Needs llama.cpp's llama-server on PATH, and downloads a 270 MB model.
test-local-model: .venv/.dev
	$(PIP) gguf huggingface_hub safetensors
	$(BIN)/python -m pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.runner
	$(BIN)/python -m benchmarks.suite --apart --out $(OUT)/cpu
	$(BIN)/python -m benchmarks.cold optimize examples/bias_swiglu.py --out $(OUT)/demo --airgap

bench-verifier: .venv/.dev
	$(BIN)/python -m benchmarks.verifier labels
	$(BIN)/python -m benchmarks.verifier itself
	$(BIN)/python -m benchmarks.verifier speed

bench-models: .venv/.dev
	$(BIN)/python -m benchmarks.models

bench-bus: .venv/.runner
	$(PIP) 'autogen-ext[grpc]==0.7.5'
	$(BIN)/python -m benchmarks.round_trips
	$(BIN)/python -m benchmarks.faults

bench-api: .venv/.dev
	$(BIN)/python -m benchmarks.dashboard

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
	$(PIP) --editable '.[runner,models,mcp,dev]'
	@touch $@
