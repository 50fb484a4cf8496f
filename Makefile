# Every target but the gpu ones builds its own environment. `make test TORCH=2.11` picks the version.
PYTHON ?= python3
TORCH ?= 2.14
OLDEST := 2.11
NEWEST := 2.16
NEWEST_PYTHON := 3.13
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
AT_HAND := $(if $(wildcard $(VENV)/ready),$(BIN)/python,$(PYTHON))
UV := .venv-uv/bin/uv
# One thread for each worker, or they fight over two cores.
WORKERS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal
# With TURN=n, the test targets add the thorough tests of that turn.
THIS_TURN := (due or not thorough)
# Without cached bytecode, each process that a test starts spends 20 s importing torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo finetune test test-slow test-thorough test-core test-stand-in lint format smoke benchmark
.PHONY: test-races test-vllm environment gpu-check gpu-tables wheels titan

environment: $(VENV)/ready

demo: $(VENV)/ready
	$(BIN)/python examples/finetune_gpt2.py $(if $(RECIPE),--recipe $(RECIPE)) $(ARGS)

finetune: $(VENV)/ready
	$(BIN)/python -m benchmarks.finetune $(ARGS)

test: $(VENV)/ready
	$(PYTEST) -m "not slow and $(THIS_TURN)" $(ARGS)

test-slow: $(VENV)/ready
	$(PYTEST) -m "slow and $(THIS_TURN)" $(ARGS)

# What takes turns in `.ci/run`. Run it after changing a kernel, and before a release.
test-thorough: $(VENV)/ready
	$(PYTEST) -m thorough $(ARGS)
	$(MAKE) test-stand-in ARGS="-m thorough"
	$(MAKE) test-races ARGS="-m thorough"
	$(MAKE) test-vllm ARGS="-m thorough"
	$(MAKE) test-stand-in TORCH=$(OLDEST) ARGS=
	$(MAKE) test-stand-in TORCH=$(NEWEST) ARGS=
	$(MAKE) test-core TORCH=$(OLDEST) ARGS="-m 'core and thorough'"
	$(MAKE) test-core TORCH=$(NEWEST) ARGS="-m 'core and thorough'"

test-core: $(VENV)/ready
	$(PYTEST) -m "core and $(THIS_TURN)" $(ARGS)

# Without rewritten asserts or long tracebacks, pytest prints no tensor: the stand-in's hold nothing.
test-stand-in: $(VENV)/ready
	$(BIN)/python -m tests.support.stand_in -m pytest -q -n $(WORKERS) --dist worksteal \
		--assert=plain --tb=short tests/test_gpu.py $(ARGS)

test-races: .venv-ttsem/ready
	OMP_NUM_THREADS=1 .venv-ttsem/bin/python -m pytest -q tests/races -m "$(THIS_TURN)" $(ARGS)

test-vllm: build/vllm/ready
	PYTHONPATH=$(CURDIR)/build/vllm OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/serving \
		-m "$(THIS_TURN)" $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/ready
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

smoke: $(UV)
	bash .ci/smoke $(abspath $(UV)) $(TORCH)

benchmark: $(VENV)/ready
	$(BIN)/python -m benchmarks.stock
	$(BIN)/python -m benchmarks.stock --chips
	$(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.machine_code
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.gather_bytes
	$(BIN)/python -m benchmarks.load_memory
	$(BIN)/python -m benchmarks.gemm_code

# torchtitan has pins of its own, and 0.4 needs a newer torch. `TITAN=0.3 TORCH=2.14` runs the last.
TITAN ?= 0.4
titan: TITAN_TORCH = $(if $(filter file,$(origin TORCH)),$(NEWEST),$(TORCH))
titan: | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv-titan-$(TITAN)
	$(UV) pip install -q --python .venv-titan-$(TITAN) "torch==$(TITAN_TORCH).*" "torchtitan==$(TITAN).*" \
		"tokenizers<1" -e .
	.venv-titan-$(TITAN)/bin/python -m tests.support.stand_in -m benchmarks.titan $(or $(ARGS),llama)

# Needs no network: it uses the torch that is already there, and whatever `make wheels` fetched.
gpu-check:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/wheels wheels/*.whl)
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/wheels:$$PYTHONPATH" \
		$(AT_HAND) -m benchmarks.gpu.check $(addprefix --stage ,$(STAGE)) $(ARGS)

gpu-tables:
	$(PYTHON) -m benchmarks.gpu.tables $(or $(ARGS),gpu-check.json)

wheels:
	$(PYTHON) -m pip download -q --dest wheels pytest expecttest rich importlib-metadata
	$(PYTHON) -m pip download -q --dest wheels --no-deps "torchao==0.18.*" peft diffusers

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install -q uv

# The newest torch runs on the newest Python that we support, so that one run tests both.
.venv-$(NEWEST)/ready: private PYTHON = "$$(bash .ci/python $(NEWEST_PYTHON))"
$(VENV)/ready: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install -q --python $(VENV) "torch==$(TORCH).*" -e ".[test,lint]"
	touch $@

# ttsem needs Python 3.12 and Triton 3.8, so it has an environment of its own.
.venv-ttsem/ready: pyproject.toml | $(UV)
	$(UV) venv -q --clear --python "$$(bash .ci/python 3.12)" .venv-ttsem
	$(UV) pip install -q --python .venv-ttsem "ttsem[triton]==0.1.0" ml_dtypes -e .
	touch $@

# vLLM would bring its own torch and gigabytes of kernels, so it lies beside the environment too.
build/vllm/ready: tests/serving/requirements.txt | $(VENV)/ready
	$(UV) pip install -q --python $(VENV) --no-deps --target build/vllm -r $<
	touch $@
