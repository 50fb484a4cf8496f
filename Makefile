# Every target but gpu-check builds its own environment. `make test TORCH=2.11` picks the version.
PYTHON ?= python3
TORCH ?= 2.14
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
UV := .venv-uv/bin/uv
# Without cached bytecode, each process that a test starts spends 20 s importing torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-core lint format smoke benchmark gpu-check wheels

demo: $(VENV)/ready
	$(BIN)/python examples/finetune_gpt2.py $(if $(RECIPE),--recipe $(RECIPE)) $(ARGS)

test: $(VENV)/ready
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/ready
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

test-core: $(VENV)/ready
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m core $(ARGS)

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
	$(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.gather_bytes

# Needs no network: it uses the torch that is already there, and whatever `make wheels` fetched.
gpu-check:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/wheels wheels/*.whl)
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/wheels:$$PYTHONPATH" \
		$(if $(wildcard $(VENV)/ready),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

wheels:
	$(PYTHON) -m pip download -q --dest wheels pytest expecttest rich
	$(PYTHON) -m pip download -q --dest wheels --no-deps "torchao==0.18.*"

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install -q uv

$(VENV)/ready: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install -q --python $(VENV) "torch==$(TORCH).*" -e ".[test,lint]"
	touch $@
