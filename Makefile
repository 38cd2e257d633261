PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS := pyproject.toml constraints.txt

SIM_VENV ?= .venv-simgpu
SIM_TORCH := torch==2.14.1
CUDA_HEADERS := 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'

# Runs a command on simulated GPUs, in the environment $(1). No test may skip there.
simulated = PATH="$(abspath $(1))/bin:$$PATH" NBDIST_TESTS_HAVE_ALL_TOOLS=1 \
	tests/standins/gpu/run --gpus 4 --gib 2 --
# For the environment $(1), in a folder of its own: accelerate imports DeepSpeed wherever it finds it.
install_deepspeed = DS_BUILD_OPS=0 $(1)/bin/pip install --upgrade --no-deps \
	--target $(1)/deepspeed/site-packages -r tests/deepspeed.txt
# One more worker than CI has cores, since the tests spend much of their time waiting.
PYTEST := pytest -n 3 --dist loadfile
# Where a target runs pytest twice, ARGS may leave one run with no test, which is status 5.
OR_NONE_PICKED = $(if $(ARGS),|| [ $$? = 5 ])

# Every node and rank imports nbdist, and would compile it each time.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help install demo simgpu test test-unit test-simgpu test-gpu lint format bench soak test-oldest test-cuda-build

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(VENV)/.dev $(VENV)/.deepspeed ## Set up .venv with the pinned versions

demo: $(VENV)/.tutorials ## Open the tutorials in JupyterLab
	$(BIN)/nbdist demo $(ARGS)

test: install ## Run the tests (ARGS="-k hangs" picks some)
	$(BIN)/$(PYTEST) $(ARGS)

test-unit: install ## Run the tests that need no ranks and no torch, in seconds
	$(BIN)/pytest tests/unit $(ARGS)

simgpu: $(SIM_VENV)/.simgpu $(SIM_VENV)/.deepspeed ## Set up .venv-simgpu with a CUDA build of torch, and build the simulator
	$(call simulated,$(SIM_VENV)) true

test-simgpu: simgpu ## Run the GPU tests on simulated GPUs, on both of torch's NCCL backends
	$(call simulated,$(SIM_VENV)) $(PYTEST) -m gpu $(ARGS)
	TORCH_DIST_USE_NCCL2=1 $(call simulated,$(SIM_VENV)) $(PYTEST) -m 'gpu and nccl' $(ARGS) \
		$(OR_NONE_PICKED)

test-gpu: ## Run the GPU tests on real GPUs with your own Python and torch, and write gpu-report.md
	$(PYTHON) -m tests.gpu_report $(ARGS)

lint: install ## Check format, style, types and the direction of imports
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Format the code
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

bench: $(VENV)/.peers simgpu ## Measure nbdist beside torchrun and its peers
	$(BIN)/hf download distilbert/distilgpt2 config.json model.safetensors
	unshare --map-root-user --net --pid --fork --mount-proc \
		$(BIN)/python -m benchmarks.speed --peers $(VENV)/peers $(ARGS)
	$(BIN)/python -m benchmarks.deadlock
	$(call simulated,$(SIM_VENV)) python -m benchmarks.deadlock

soak: install ## Launch 200 times with random kills, interrupts, breakpoints and recordings
	NBDIST_SOAK_LAUNCHES=200 $(BIN)/pytest --timeout 0 tests/system/soak

test-oldest: ## Run the tests against the oldest supported versions
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -c tests/oldest.txt -e '.[dev]'
	.venv-oldest/bin/$(PYTEST) $(ARGS)

test-cuda-build: ## Run all tests on the newest torch, the GPU ones on simulated GPUs
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --upgrade torch $(CUDA_HEADERS) -e '.[dev]'
	$(call install_deepspeed,.venv-cuda)
	$(call simulated,.venv-cuda) $(PYTEST) -m gpu $(ARGS) $(OR_NONE_PICKED)
	.venv-cuda/bin/$(PYTEST) -m 'not gpu' $(ARGS) $(OR_NONE_PICKED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes in first, so that no other package's range picks a different one.
$(VENV)/.tutorials $(VENV)/.dev: $(VENV)/.%: $(PINS) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	$(BIN)/python -m compileall -q nbdist
	@touch $@

# The same pins, but for torch: 2.14 has both NCCL backends.
$(SIM_VENV)/.simgpu: $(PINS)
	$(PYTHON) -m venv $(SIM_VENV)
	grep -v '^torch==' constraints.txt > $(SIM_VENV)/constraints.txt
	$(SIM_VENV)/bin/pip install -c $(SIM_VENV)/constraints.txt $(SIM_TORCH) $(CUDA_HEADERS) -e '.[dev]'
	@touch $@

$(VENV)/.deepspeed: | $(VENV)/.dev
$(SIM_VENV)/.deepspeed: | $(SIM_VENV)/.simgpu
$(VENV)/.deepspeed $(SIM_VENV)/.deepspeed: tests/deepspeed.txt
	$(call install_deepspeed,$(@D))
	@touch $@

# In a folder of their own, since some of them change JupyterLab just by being installed.
$(VENV)/.peers: benchmarks/peers.txt | install
	$(BIN)/pip install --upgrade --no-deps --target $(VENV)/peers -r $<
	@touch $@
