# Every target does its own set-up, in .venv. `make help` lists them.

PYTHON ?= python3
ARGS ?=
FUZZ_SECONDS ?= 300
MESHRDMA_WERROR ?= OFF
MESHRDMA_REQUIRE_RDMA ?= OFF

VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
EXAMPLE_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
VLLM_VENV := .venv-vllm
CMAKE_TREE := build/editable
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CMAKE_OPTIONS := -Ccmake.define.MESHRDMA_WERROR=$(MESHRDMA_WERROR) \
                 -Ccmake.define.MESHRDMA_REQUIRE_RDMA=$(MESHRDMA_REQUIRE_RDMA)
TEST_LAYER = python -m pytest tests/integrations $(ARGS) || [ $$? = 5 ]
TEST_LAYER_CUDA = env MESHRDMA_TEST_CUDA=stand-in python -m pytest tests/integrations $(ARGS) -m cuda || [ $$? = 5 ]
EACH_C_FILE := git ls-files -z '*.c' '*.h' | xargs -0 --no-run-if-empty

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo wheel test-fast test test-integrations vllm-example gpu soak fuzz lint format docs bench conditions compare against clean
.PHONY: install tools vllm integrations verl test-packages compare-packages always
.DELETE_ON_ERROR:
# Prerequisites are in order: system packages decide what the build finds.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' Makefile
	@echo 'ARGS="..." goes to the program that a target runs.'

demo: install ## Eight agents exchange tensors and verify them
	$(BIN)/meshrdma demo $(ARGS)

wheel: $(STAMPS)/wheel-tools ## Build dist/*.whl, which installs on x86-64 without a compiler
	@$(PYTHON) -m scripts.system_packages wheel
	$(BIN)/python -m scripts.build_wheel $(ARGS)

test-fast: tools install ## Run the quick tests, which need no root, guest or download
	$(BIN)/python -m tests.tiers --tiers fast $(ARGS)

test: test-packages tools install vllm ## Run every tier of the tests; as root, install what they need
	$(BIN)/python -m tests.tiers $(ARGS)

# pytest's status 5 means that ARGS selects no test of that layer.
test-integrations: integrations verl vllm ## Test against real Ray, torchft, DLSlime, verl and vLLM, on the CPU
	scripts/in-layer integrations $(TEST_LAYER)
	scripts/in-layer verl $(TEST_LAYER)
	scripts/with-vllm $(TEST_LAYER)
	scripts/in-layer integrations $(TEST_LAYER_CUDA)
	scripts/in-layer verl $(TEST_LAYER_CUDA)
	scripts/with-vllm $(TEST_LAYER_CUDA)

vllm-example: vllm ## Run real vLLM servers on meshrdma, on the CPU
	$(BIN)/hf download --quiet $(EXAMPLE_MODEL) --include '*.json' --include '*.txt' --include '*.safetensors'
	scripts/with-vllm python examples/vllm_serving.py $(EXAMPLE_MODEL)

vllm: tools install ## Build the environment in which scripts/with-vllm runs commands
	@$(PYTHON) -m scripts.system_packages vllm
	@if [ "$$(uname -m)" = x86_64 ]; then $(MAKE) --silent $(VLLM_VENV)/stamp; \
	else echo "vLLM's kernels are built only for x86_64." >&2; fi

integrations: tools install .venv-integrations/stamp ## Build the environment with torchft, DLSlime and NIXL

verl: tools install .venv-verl/stamp ## Build the environment with verl

gpu: tools install ## On a real GPU, run the CUDA tests and then the CUDA benchmark
	MESHRDMA_TEST_CUDA=real $(BIN)/python -m pytest tests/cuda tests/conformance $(ARGS)
	$(BIN)/python -m benchmarks.conditions --only cuda

soak: tools install ## Six agents under seeded faults, for 20 minutes
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: test-packages tools install ## Fuzz each C parser for FUZZ_SECONDS
	MESHRDMA_FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/python -m pytest tests/native/test_fuzzers.py $(ARGS)

lint: test-packages tools install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m scripts.check_c_layers
	$(EACH_C_FILE) $(BIN)/clang-format --dry-run -Werror

format: tools ## Format the Python and the C
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(EACH_C_FILE) $(BIN)/clang-format -i

docs: install ## Write docs/api.md from the docstrings
	$(BIN)/python -m scripts.api_reference

bench: tools install ## Measure latency, bandwidth and idle CPU under pytest-benchmark
	$(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr,max,rounds $(ARGS)

conditions: tools install ## Measure under load and delay, and with tensors, weights and a large fleet
	$(BIN)/python -m benchmarks.conditions $(ARGS)

compare: compare-packages install vllm ## Measure against other engines and the machine's floors
	$(BIN)/python -m benchmarks.compare $(ARGS)

against: install ## Measure the working tree beside the commit in ARGS
	$(BIN)/python -m benchmarks.compare.against $(ARGS)

clean: ## Remove the environments, builds and caches
	rm -rf $(VENV) $(VLLM_VENV) .venv-integrations .venv-verl build dist .benchmarks .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

# Set-up

# Byte-compiled because the emulated guest compiles slowly, and cannot keep the result.
install: $(STAMPS)/project
	@$(BIN)/python -m compileall -q meshrdma ctrlplane benchmarks tests

tools: $(STAMPS)/tools

test-packages:
	@$(PYTHON) -m scripts.system_packages test

compare-packages:
	@$(PYTHON) -m scripts.system_packages compare

# Dependency groups came with pip 25.1.
$(STAMPS)/venv:
	@$(PYTHON) -m scripts.system_packages python
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) 'pip>=25.1'
	@mkdir -p $(STAMPS) && touch $@

$(STAMPS)/builders: $(STAMPS)/venv pyproject.toml
	$(PIP_INSTALL) --group build
	@touch $@

$(STAMPS)/wheel-tools: $(STAMPS)/venv pyproject.toml
	$(PIP_INSTALL) --group wheel
	@touch $@

# torch goes alone and first, so that nothing else chooses a build of it.
$(STAMPS)/tools: $(STAMPS)/venv pyproject.toml
	$(PIP_INSTALL) --group torch
	$(PIP_INSTALL) --group dev
	@touch $@

$(STAMPS)/settings: $(STAMPS)/venv always
	@scripts/build-inputs settings $@ $(CMAKE_OPTIONS)

$(STAMPS)/sources: $(STAMPS)/venv always
	@scripts/build-inputs sources $@

# CMake's cache would keep the old compiler and flags.
$(STAMPS)/cmake-tree: $(STAMPS)/settings
	@rm -rf $(CMAKE_TREE) && touch $@

$(STAMPS)/project: $(STAMPS)/builders $(STAMPS)/cmake-tree $(STAMPS)/sources
	$(PIP_INSTALL) --no-build-isolation -Cbuild-dir=$(CMAKE_TREE) $(CMAKE_OPTIONS) --editable .
	@touch $@

.venv-integrations/stamp .venv-verl/stamp: .venv-%/stamp: scripts/install-integrations $(STAMPS)/venv
	@$(PYTHON) -m scripts.system_packages layer
	scripts/install-integrations $*

$(VLLM_VENV)/stamp: scripts/install-vllm $(STAMPS)/venv
	@echo "Building vLLM for the CPU in $(VLLM_VENV)"
	scripts/install-vllm
	@touch $@
