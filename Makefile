# The first that runs and is supported. A version manager puts names on the path that do not run.
SUPPORTED := import sys; assert (3, 10) <= sys.version_info < (3, 13)
PYTHON ?= $(firstword $(foreach name,python3 python3.12 python3.11 python3.10,\
	$(shell $(name) -c '$(SUPPORTED)' 2>/dev/null && echo $(name))) python3)
BIN := .venv/bin
READY := .venv/.installed
NATIVE := $(wildcard data_io/images/native/*.[ch])
C_FILES := $(NATIVE) $(wildcard benchmarks/*.c tests/fuzzing/*.c)
C_FLAGS := -std=gnu11 -Wall -Wextra -Werror -Idata_io/images/native
PYTEST := $(BIN)/pytest -q --numprocesses=2 --dist=worksteal
WITHOUT_NETWORK := $(BIN)/python -m tests.stand_ins.network

.PHONY: install demo test test-long test-accelerator test-oldest fuzz lint format pins api-reference

install: $(READY)

# uv only makes this quick. Without compiled bytecode, TensorFlow takes twice as long to import.
$(READY): pyproject.toml requirements.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e . \
		--reinstall-package lockstep-trainer
	touch $@

demo: $(READY)
	$(BIN)/lockstep demo
	@echo "To have these commands on your path: source $(BIN)/activate"

test: $(READY)
	$(PYTEST) -m "not long" --ignore=tests/isolated
	$(WITHOUT_NETWORK) $(PYTEST) -m "not long" tests/isolated

# In parts, since a process grows with each model that it traces. Over all of these, one took 13 GB.
test-long: $(READY)
	$(PYTEST) -m long tests/trainer
	$(PYTEST) -m long tests/tasks
	$(PYTEST) -m long --ignore=tests/trainer --ignore=tests/tasks --ignore=tests/isolated
	$(WITHOUT_NETWORK) $(PYTEST) -m long tests/isolated

# For a pod, add TPU=NAME.
test-accelerator: $(READY)
	$(BIN)/python -m tests.accelerator

# The tests, with the oldest version of each library that pyproject.toml allows.
OLDEST := .venv/oldest
TESTS ?= tests
test-oldest: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OLDEST)
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(OLDEST)/oldest.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python --compile-bytecode \
		--constraint $(OLDEST)/oldest.txt -e '.[dev,mlflow,onnx,s3,tflite]'
	$(subst $(BIN),$(OLDEST)/bin,$(PYTEST)) -m "not long" --ignore=tests/isolated $(TESTS)

# It needs clang, with libFuzzer and the sanitizers.
FUZZ_SECONDS ?= 1200
fuzz: $(READY)
	$(BIN)/python -m tests.fuzzing.run $(FUZZ_SECONDS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	@$(CC) $(C_FLAGS) -fsyntax-only $(filter %.c,$(C_FILES))
	@$(BIN)/clang-tidy --quiet $(filter %.c,$(C_FILES)) -- $(C_FLAGS)

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

api-reference: $(READY)
	$(BIN)/python docs/make_api_reference.py

pins: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --extra dev --extra hub --extra mlflow --extra onnx --extra s3 --extra tflite \
		--no-header --no-annotate pyproject.toml -o requirements.txt
