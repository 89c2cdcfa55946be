# Every target does its own set-up: Python packages go into .venv, and the real models into models/.

PROMPT ?= What is the capital of France?
PYTEST_ARGS ?=
# Another ONNX Runtime for the tests than the oldest that is supported, as pip names it: onnxruntime is the newest.
ORT ?=
VARIANTS_PER_SOURCE ?= 2
HOPPER_VARIANTS_PER_SOURCE ?= 16

VENV := .venv
DEMO_MODEL := models/smollm2-135m-int4
REAL_MODEL := models/distilgpt2-int4
DEMO_NAME := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_REVISION := 12fd25f77366fa6b3b4b768ec3050bf629380bac
RAY_VENV := target/ray-venv
KERNEL_CACHE := target/kernel-cache
CACHE_STAMP := $(KERNEL_CACHE)/.version-$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
OTHER_ORT := target/other-ort

# Tests get a build of their own, in which our crates are unoptimised and have debug assertions. It shares its
# dependencies with the release build, and leaves target/release to that. The emulator, where tests spend their time,
# and the loops over a checkpoint's weights stay as they are released.
CHECKED := target/checked
CHECKED_CRATES := $(filter-out nibble-emulator nibble-weights,$(notdir $(wildcard crates/*)))
CHECKED_ENV := CARGO_TARGET_DIR="$(CURDIR)/$(CHECKED)" CARGO_BUILD_BUILD_DIR="$(CURDIR)/target"
CHECKED_FLAGS := --release --locked $(foreach crate,$(CHECKED_CRATES),\
  $(addprefix --config=profile.release.package.$(crate).,opt-level=0 debug-assertions=true overflow-checks=true))
EXAMPLES := $(CHECKED)/release/examples
COMPILE_KERNELS := $(EXAMPLES)/compile_kernels
CHECKPOINT := $(CHECKED_ENV) $(VENV)/bin/python -m nibble_models checkpoint

override PROMPT := $(value PROMPT)
export PROMPT
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export ORT_DISABLE_TELEMETRY := 1

NO_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 || echo yes)
ifdef NO_GPU
export NIBBLE_DEVICE ?= emulator
endif

.NOTPARALLEL:
.PHONY: environment setup build demo wheel test test-quick test-rust test-python test-wheel test-ray
.PHONY: lint compile-kernels compile-hopper compile-tested

demo: | $(VENV)/.ready
	cargo build --release --locked
	rm -rf $(DEMO_MODEL)
	target/release/nibble export $(DEMO_NAME)@$(DEMO_REVISION) $(DEMO_MODEL)
ifdef NO_GPU
	@echo "No NVIDIA GPU was found, so the same kernels run on the CPU emulator, far more slowly, for at most 32 tokens."
endif
	target/release/nibble generate $(DEMO_MODEL) --prompt "$$PROMPT" $(if $(NO_GPU),--tokens 32)

wheel: | $(VENV)/.ready
	rm -rf dist
	$(VENV)/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .

environment: | $(VENV)/.dev-ready

# The tests can do without the demo model if the hub withholds it. Any other failure to build it is a failure.
setup: $(REAL_MODEL)/genai_config.json | environment build
	test -e $(DEMO_MODEL)/genai_config.json || \
	  $(CHECKPOINT) $(DEMO_NAME) $(DEMO_MODEL) --revision $(DEMO_REVISION) --unavailable-note $(DEMO_MODEL).unavailable
	@test -e $(DEMO_MODEL)/genai_config.json || echo "$$(cat $(DEMO_MODEL).unavailable). The tests that need it will be SKIPPED."

build:
	$(CHECKED_ENV) cargo build $(CHECKED_FLAGS) --all-targets

test: test-rust test-python

# For daily work: all but the cases that compile many kernels of their own.
test-quick: override PYTEST_ARGS += -m 'not slow'
test-quick: test

test-rust: build | $(VENV)/.dev-ready
	$(CHECKED_ENV) cargo test $(CHECKED_FLAGS)

# `compile-tested` takes all that is in the cache, and another version's variants may not fit these sources.
$(CACHE_STAMP):
	rm -rf $(KERNEL_CACHE)
	mkdir -p $(KERNEL_CACHE)
	touch $@

test-python: setup build | $(CACHE_STAMP)
ifneq ($(ORT),)
	rm -rf $(OTHER_ORT)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target $(OTHER_ORT) '$(ORT)'
endif
	$(if $(ORT),PYTHONPATH="$(CURDIR)/$(OTHER_ORT)") $(CHECKED_ENV) NIBBLE_CACHE_DIR="$(CURDIR)/$(KERNEL_CACHE)" \
	  $(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

test-wheel: wheel $(REAL_MODEL)/genai_config.json
	ci/check_wheel.sh dist/*.whl $(REAL_MODEL)

# Ray is large, so it gets an environment of its own.
test-ray: wheel $(REAL_MODEL)/genai_config.json
	$(VENV)/bin/python -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/pip install --quiet --disable-pip-version-check -r ci/requirements-ray.txt
	$(RAY_VENV)/bin/pip install --quiet --disable-pip-version-check --force-reinstall dist/*.whl
	NIBBLE_CACHE_DIR="$(CURDIR)/$(KERNEL_CACHE)" $(RAY_VENV)/bin/python ci/check_ray.py $(REAL_MODEL)

lint: | $(VENV)/.dev-ready
	ci/lint.sh

compile-kernels: compile-tested compile-hopper

# The most different of the variants that `make test` used.
compile-tested: build | $(VENV)/.dev-ready
	$(COMPILE_KERNELS) --limit-per-source $(VARIANTS_PER_SOURCE) $(KERNEL_CACHE)

# The most different of the variants that the planner picks on an H100, some of which only Hopper runs. NVRTC 12.1 is the
# oldest that gets them all.
compile-hopper: build | $(VENV)/.dev-ready
	rm -rf target/hopper
	mkdir -p target/hopper
	$(VENV)/bin/python ci/planned_kernels.py $(EXAMPLES)/planned_kernels > target/hopper/list.json
	$(COMPILE_KERNELS) --limit-per-source $(HOPPER_VARIANTS_PER_SOURCE) --out target/hopper target/hopper/list.json
	$(VENV)/bin/python ci/check_wgmma.py $(VENV)/lib/python*/site-packages/nvidia/cu13/bin/nvdisasm target/hopper
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target target/hopper/old nvidia-cuda-nvrtc-cu12==12.1.105
	NVRTC_DYLIB_PATH=target/hopper/old/nvidia/cuda_nvrtc/lib $(COMPILE_KERNELS) --limit-per-source 2 target/hopper/list.json

$(REAL_MODEL)/genai_config.json: | $(VENV)/.ready build
	$(CHECKPOINT) distilbert/distilgpt2 $(REAL_MODEL) --revision 2290a62682d06624634c1f46a6ad5be0f47f38aa

$(VENV)/.ready: ci/setup.sh ci/requirements.txt
	ci/setup.sh
	touch $@

$(VENV)/.dev-ready: ci/requirements-dev.txt ci/setup_genai.sh $(VENV)/.ready
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	ci/setup_genai.sh
	touch $@
