PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
OUT ?= out
WHEELS ?= out/wheels
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
ENVS := $(CURDIR)/.venv/toolchains
# One more than the cores, since a test often waits for a server or a child.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 5))')
OLDEST_TRITON = $(ENVS)/triton-3.6/bin/python -m pytest tests/gpu_runner/toolchains/test_triton*.py --numprocesses 2
export FUSEWRIGHT_TEST_CACHE ?= $(HOME)/.cache/fusewright-tests

.PHONY: setup toolchains demo test test-labelled test-sweeps test-stack test-cluster test-node test-containers test-local-model test-toolchains test-operators test-web lint bench bench-coverage bench-operators bench-verifier bench-liger bench-own-code bench-packed bench-bus bench-models bench-runners bench-api bench-emulated bench-analysis bench-whole-models bench-training gpu-wheels test-gpu

setup: .venv/.dev

demo: .venv/.runner
	$(BIN)/fusewright optimize examples/bias_swiglu.py --out $(OUT)/demo --airgap

test: .venv/.dev
	$(BIN)/python -m pytest -m 'not (sweep or stack or web or toolchains or slow or containers or cluster or node)' \
	--numprocesses $(WORKERS) --dist loadfile

# The labelled kernels that are not in `make test`'s sample.
test-labelled: .venv/.dev
	$(BIN)/python -m pytest -m sweep tests/gpu_runner/verify/test_labelled_kernels.py --numprocesses auto --maxprocesses 4 --dist worksteal

# All that the other targets only sample: labelled kernels, random graphs, slow Triton kernels, and the oldest Triton.
test-sweeps: toolchains
	$(BIN)/python -m pytest -m sweep --numprocesses auto --maxprocesses 4 --dist worksteal
	$(OLDEST_TRITON) -k 'not (suite or spills or scans_windows)'

# Every operator that the generator lowers, against eager on PyTorch's own samples. SAMPLES=8 takes that many of each.
# BACKWARD=1 compares gradients too, and resumes from the file RECORD if one is named.
test-operators: .venv/.dev
	TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python -m benchmarks.operators $(if $(SAMPLES),--most $(SAMPLES)) \
		$(if $(BACKWARD),--backward) $(if $(RECORD),--record $(RECORD))

# The services together, the whole stack as processes, the installed package, and the longest whole commands.
test-stack: .venv/.dev
	$(BIN)/python -m pytest -m stack --numprocesses $(WORKERS) --dist loadfile

# Needs root, to make network namespaces; and etcd, kube-apiserver, kube-controller-manager, kube-scheduler and helm on PATH.
test-cluster: .venv/.dev
	$(BIN)/python -m pytest -m cluster --numprocesses 2 --dist loadfile

# The chart's pods on a real kubelet. docs/kubernetes.md says what it needs.
test-node: .venv/.dev
	.ci/with-node $(BIN)/python -m pytest -m node

# Needs a Docker engine. The bus's tests run again here, on Redis's own image.
test-containers: .venv/.dev
	docker compose pull --quiet --policy missing redis
	$(BIN)/python -m pytest tests/integration/test_compose.py tests/agent_runtime/bus/test_bus.py

# Needs Chromium on PATH.
test-web: .venv/.dev
	$(BIN)/python -m pytest -m web --numprocesses 2 --dist loadfile

# A real 270 MB model, which it downloads: as the agents' LLM, and in the tutorial. Needs llama.cpp's llama-server on PATH.
test-local-model: $(ENVS)/transformers/.made
	$(PIP) gguf huggingface_hub safetensors
	FUSEWRIGHT_PYTHON_TRANSFORMERS=$(ENVS)/transformers $(BIN)/python -m pytest -m slow

# The toolchains that conflict with ours each get an environment, 5 GB in all.
toolchains: .venv/.dev $(addprefix $(ENVS)/,$(addsuffix /.made,triton-3.6 tilelang triton-ascend mindspore transformers))

# Needs nvcc on PATH. The oldest Triton repeats a sample of the newest's tests.
test-toolchains: toolchains
	FUSEWRIGHT_PYTHON_TILELANG=$(ENVS)/tilelang FUSEWRIGHT_PYTHON_TRITON_ASCEND=$(ENVS)/triton-ascend \
	FUSEWRIGHT_PYTHON_MINDSPORE=$(ENVS)/mindspore FUSEWRIGHT_PYTHON_TRANSFORMERS=$(ENVS)/transformers \
	$(BIN)/python -m pytest -m 'toolchains and not sweep' --numprocesses $(WORKERS)
	$(OLDEST_TRITON) -k 'triton_interpreter and not to_tma or every_config or people_really or bfloat16_is or optimize_writes or (wrong_kernel and not shapes)'

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.runner
	$(BIN)/python -m benchmarks.suite --out $(OUT)/cpu
	$(BIN)/python -m benchmarks.suite --problems benchmarks/problems/contraction --out $(OUT)/contraction
	$(BIN)/python -m benchmarks.suite --problems benchmarks/problems/contraction --freeze --out $(OUT)/frozen
	$(BIN)/python -m benchmarks.suite --problems benchmarks/problems/missed --out $(OUT)/missed
	$(BIN)/python -m benchmarks.suite --problems benchmarks/problems/training --backward --out $(OUT)/training
	$(BIN)/python -m benchmarks.suite --backward --out $(OUT)/backward
	$(BIN)/python -m benchmarks.cold optimize examples/bias_swiglu.py --out $(OUT)/demo --airgap

# Every lowered operator beside eager and Inductor. Run it again to go on; `make bench-operators ARGS=--help` lists its options.
bench-operators: .venv/.runner
	$(BIN)/python -m benchmarks.operator_speed --out $(OUT)/operators.jsonl $(ARGS)

bench-verifier: .venv/.dev
	$(BIN)/python -m benchmarks.verifier labels
	$(BIN)/python -m benchmarks.verifier itself
	$(BIN)/python -m benchmarks.verifier speed

# The verdicts on Liger's kernels under --backward. Its wheel goes in a folder of its own, without its dependencies.
bench-liger: .venv/.dev
	$(PIP) --no-deps --upgrade --target $(ENVS)/liger liger-kernel==0.8.7
	$(BIN)/python -m benchmarks.liger_verdicts $(ENVS)/liger

# Replays twelve recorded searches. ARGS=--help lists its options, such as searching afresh.
bench-models: .venv/.dev
	$(BIN)/python -m benchmarks.models --out $(OUT)/searches $(ARGS)
	$(BIN)/python -m benchmarks.workbench

bench-own-code: .venv/.runner
	$(BIN)/python -m benchmarks.own_code $(ARGS)

bench-packed: .venv/.runner
	$(BIN)/python -m benchmarks.packed $(ARGS)

bench-bus: .venv/.runner
	$(PIP) 'autogen-ext[grpc]==0.7.5'
	$(BIN)/python -m benchmarks.round_trips
	$(BIN)/python -m benchmarks.faults

bench-runners: .venv/.runner
	$(BIN)/python -m benchmarks.runners

bench-api: .venv/.dev
	$(BIN)/python -m benchmarks.dashboard

# Our Triton beside Inductor's, with no GPU. VALUES=1 checks values and registers instead; ONLY=rmsnorm picks problems.
bench-emulated: .venv/.dev
	$(BIN)/python -m benchmarks.emulated $(ONLY) $(if $(VALUES),--values) --out $(OUT)/emulated

bench-analysis: .venv/.dev
	for words in planted 'planted --no-shapes' large; do $(BIN)/python -m benchmarks.analysis $$words || exit; done

# Downloads 2 GB of weights. ONLY='vit-base compiling' picks cases; llama.cpp's llama-bench is used if it is on PATH.
bench-whole-models: $(ENVS)/models/.made
	$(ENVS)/models/bin/python -m benchmarks.whole_models $(ONLY) --out $(OUT)/models

# Whole training steps. ARGS=--curves compares the losses of 100 steps instead.
bench-training: $(ENVS)/models/.made
	$(ENVS)/models/bin/python -m benchmarks.training --out $(OUT)/steps $(ARGS)

# Tiny architectures and PyTorch's module_db through the back end. ARGS=--help lists its options, such as --resume.
bench-coverage: $(ENVS)/transformers/.made
	$(ENVS)/transformers/bin/python -m benchmarks.coverage --out $(OUT)/coverage $(ARGS)

# What `make test-gpu` needs on a machine that has torch, Triton and pytest, and no network.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels --out $(WHEELS) --python $(GPU_PYTHON) --machine $(GPU_MACHINE)

# One slice of under 8 minutes. Run it again to go on; `make test-gpu ARGS=--help` lists its options.
# It uses $(PYTHON) as it is, since a GPU machine has its own build of torch and Triton.
test-gpu:
	$(PYTHON) -m benchmarks.gpu --wheels $(WHEELS) --copy-to $(OUT) $(ARGS)

.venv/.runner: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[runner]'
	@touch $@

.venv/.dev: .venv/.runner
	$(PIP) --editable '.[runner,agents,dev]'
	@touch $@

PACKAGES_triton-3.6 := triton==3.6.0
PACKAGES_tilelang := tilelang==0.1.16
PACKAGES_triton-ascend := triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy<2.4'
PACKAGES_models := --constraint constraints.txt transformers onnx onnxscript onnxruntime openvino gguf peft
PACKAGES_transformers := transformers==5.27.1 kernels==0.19.3
PACKAGES_mindspore := mindspore==2.10.0 'numpy<2' 'scipy<1.14'

# Each sees .venv's packages behind its own, which saves a copy of torch.
$(ENVS)/%/.made: | .venv/.dev
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' \
	> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/behind.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts $(PACKAGES_$*)
	@touch $@
