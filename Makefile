# Every target does its own set-up: Python packages go into .venv, and the demo model into models/.

PROMPT ?= What is the capital of France?
PYTEST_ARGS ?=
# Another ONNX Runtime for the tests than the oldest that is supported, as pip names it: onnxruntime is the newest.
ORT ?=
VARIANTS_PER_SOURCE ?= 2

VENV := .venv
DEMO_MODEL := models/smollm2-135m-int4
RAY_VENV := target/ray-venv
KERNEL_CACHE := target/kernel-cache
OTHER_ORT := target/other-ort
COMPILE_KERNELS := $(or $(CARGO_TARGET_DIR),target)/release/examples/compile_kernels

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
.PHONY: setup build demo wheel test test-rust test-python test-wheel test-ray
.PHONY: lint compile-kernels compile-hopper compile-tested

demo: $(DEMO_MODEL)/genai_config.json | $(VENV)/.ready
	cargo build --release --locked
ifdef NO_GPU
	@echo "No NVIDIA GPU was found, so the same kernels run on the CPU emulator, far more slowly, for at most 32 tokens."
endif
	target/release/nibble generate $(DEMO_MODEL) --prompt "$$PROMPT" $(if $(NO_GPU),--tokens 32)

wheel: | $(VENV)/.ready
	rm -rf dist
	$(VENV)/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .

setup: $(DEMO_MODEL)/genai_config.json | $(VENV)/.dev-ready

build:
	cargo build --release --locked --all-targets

test: test-rust test-python

test-rust: build | $(VENV)/.dev-ready
	cargo test --release --locked

test-python: setup build
ifneq ($(ORT),)
	rm -rf $(OTHER_ORT)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target $(OTHER_ORT) '$(ORT)'
endif
	$(if $(ORT),PYTHONPATH="$(CURDIR)/$(OTHER_ORT)") NIBBLE_CACHE_DIR="$(CURDIR)/$(KERNEL_CACHE)" $(VENV)/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

test-wheel: wheel $(DEMO_MODEL)/genai_config.json
	ci/check_wheel.sh dist/*.whl $(DEMO_MODEL)

# Ray is large, so it gets an environment of its own.
test-ray: wheel $(DEMO_MODEL)/genai_config.json
	$(VENV)/bin/python -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/pip install --quiet --disable-pip-version-check -r ci/requirements-ray.txt
	$(RAY_VENV)/bin/pip install --quiet --disable-pip-version-check --force-reinstall dist/*.whl
	NIBBLE_CACHE_DIR="$(CURDIR)/$(KERNEL_CACHE)" $(RAY_VENV)/bin/python ci/check_ray.py $(DEMO_MODEL)

lint: | $(VENV)/.dev-ready
	ci/lint.sh

compile-kernels: compile-tested compile-hopper

# The most different of the variants that `make test` used.
compile-tested: build | $(VENV)/.dev-ready
	$(COMPILE_KERNELS) --limit-per-source $(VARIANTS_PER_SOURCE) $(KERNEL_CACHE)

# The variants that only Hopper runs.
compile-hopper: build | $(VENV)/.dev-ready
	rm -rf target/hopper
	$(COMPILE_KERNELS) --out target/hopper ci/hopper_kernels.json
	$(VENV)/bin/python ci/check_wgmma.py $(VENV)/lib/python*/site-packages/nvidia/cu13/bin/nvdisasm target/hopper

$(DEMO_MODEL)/genai_config.json: | $(VENV)/.ready
	PYTHONPATH=onnx-models $(VENV)/bin/python -m nibble_models checkpoint HuggingFaceTB/SmolLM2-135M-Instruct $(DEMO_MODEL)

$(VENV)/.ready: ci/setup.sh ci/requirements.txt
	ci/setup.sh
	touch $@

$(VENV)/.dev-ready: ci/requirements-dev.txt ci/setup_genai.sh $(VENV)/.ready
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	ci/setup_genai.sh
	touch $@
