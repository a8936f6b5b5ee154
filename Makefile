PYTHON ?= python3
# All of SGLang's dependencies have wheels for these. uv finds one, or downloads it.
SGLANG_PYTHONS := >=3.11,<3.13
BIN := .venv/bin
# A file's tests share a server, and so do neighbouring files.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Without cached bytecode, every server process takes twice as long to import SGLang.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full soak lint test-gpu bench-gpu gpu-report gpu-bundle check-sglang

# In a bundle, the host's own Python runs on the packages, the model and the traces that came along.
ifneq ($(wildcard packed),)
GPU_PYTHON := $(PYTHON)
TRACES ?= traces
export PYTHONPATH := $(CURDIR)/site:$(CURDIR):$(CURDIR)/kernels:$(CURDIR)/patches
export HF_HUB_CACHE := $(CURDIR)/hub
export HF_HUB_OFFLINE := 1
# One kernel fewer for FlashInfer to compile.
export SGLANG_FLASHINFER_USE_PAGED := 1
test-gpu gpu-report: | site
site:
	$(PYTHON) tools/gpu_unpack.py
else
GPU_PYTHON := $(BIN)/python
TRACES ?= examples/traces.jsonl.gz
test-gpu gpu-report: .venv/installed
endif

demo: .venv/installed
	$(BIN)/hspark demo $(FLAGS)

test: .venv/installed
	$(PYTEST) -m "not slow" $(FLAGS)

test-full: .venv/installed
	$(PYTEST) -m slow $(FLAGS)

soak: .venv/installed
	SOAK_REQUESTS=2000 $(BIN)/pytest -s tests/scenarios/test_soak.py

test-gpu:
	$(GPU_PYTHON) -m pytest -rs -m "not slow" tests/kernels tests/gpu $(FLAGS)

gpu-report:
	$(GPU_PYTHON) -m benchmarks.gpu_report --traces "$(TRACES)" $(FLAGS)

bench-gpu:
	$(MAKE) gpu-report FLAGS="--jobs compile selection qwen-hspark qwen-stock $(FLAGS)"

gpu-bundle: .venv/installed
	$(BIN)/python -m tools.gpu_bundle dist --traces "$(TRACES)" $(FLAGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-sglang: .venv/installed
	@test -n "$(VERSION)" || { echo "give a release, as in: make check-sglang VERSION=1.0.1"; exit 2; }
	@folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && \
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --only-binary :all: \
		--target "$$folder" "sglang==$(VERSION)" && \
	$(BIN)/python -m tools.sglang_api "$$folder"

.venv/installed: pyproject.toml
	@folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && \
	$(PYTHON) -m venv "$$folder" && "$$folder/bin/pip" install --quiet uv && \
	"$$folder/bin/uv" venv --clear --python "$(SGLANG_PYTHONS)" .venv && \
	"$$folder/bin/uv" pip install --python $(BIN)/python --editable ".[test]"
	touch $@
