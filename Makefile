PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every server process takes twice as long to import SGLang.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full lint

demo: .venv/installed
	$(BIN)/hspark demo $(FLAGS)

test: .venv/installed
	$(BIN)/pytest -m "not slow"

test-full: .venv/installed
	$(BIN)/pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[test]"
	touch $@
