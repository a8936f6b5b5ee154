PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every server process takes twice as long to import SGLang.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full soak lint test-gpu bench-gpu gpu-bundle

# In an unpacked bundle, the host's own Python runs from `site`.
ifneq ($(wildcard site),)
GPU_PYTHON := $(PYTHON)
export PYTHONPATH := $(CURDIR)/site:$(CURDIR):$(CURDIR)/kernels:$(CURDIR)/patches
# One kernel fewer for FlashInfer to compile.
export SGLANG_FLASHINFER_USE_PAGED := 1
BENCH_FLAGS := --attention-backend flashinfer
else
GPU_PYTHON := $(BIN)/python
test-gpu bench-gpu: .venv/installed
endif

demo: .venv/installed
	$(BIN)/hspark demo $(FLAGS)

test: .venv/installed
	$(BIN)/pytest -m "not slow"

test-full: .venv/installed
	$(BIN)/pytest -m slow

soak: .venv/installed
	SOAK_REQUESTS=2000 $(BIN)/pytest -s tests/scenarios/test_soak.py

test-gpu:
	$(GPU_PYTHON) -m pytest -rs -m "not slow" tests/kernels tests/gpu $(FLAGS)

bench-gpu:
	$(GPU_PYTHON) benchmarks/gpu_selection.py
	$(GPU_PYTHON) benchmarks/gpu_step.py $(BENCH_FLAGS) $(FLAGS)

gpu-bundle: .venv/installed
	$(BIN)/python tools/gpu_bundle.py dist/gpu-bundle.tar.xz

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[test]"
	touch $@
