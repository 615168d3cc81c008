PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint format pins

install: $(READY)

# uv only makes this quick. Without compiled bytecode, TensorFlow takes twice as long to import.
$(READY): pyproject.toml requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e .
	touch $@

demo: $(READY)
	$(BIN)/lockstep demo
	@echo "To have these commands on your path: source $(BIN)/activate"

test: $(READY)
	$(BIN)/pytest -q --numprocesses=2 --dist=worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

pins: $(READY)
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --extra dev --no-header --no-annotate \
		pyproject.toml -o requirements.txt
