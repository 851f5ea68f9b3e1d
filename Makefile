PYTHON ?= python3
# auto, cpu, cublas, metal, vulkan or hipblas. A choice is remembered; until one is made, it is auto.
BUILD_TYPE ?=
EXTRAS ?= audio speech image ray dev

BIN := .venv/bin
BUILD := $(if $(BUILD_TYPE),--build-type $(BUILD_TYPE))
SETUP := $(PYTHON) -u -m scripts.install $(BUILD)
# Where the shell forbids bytecode, every worker would compile the test libraries again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto

.PHONY: run install test test-quick lint proto bench dist lock

# Installs no extras, so that the first start is short.
run:
	@$(SETUP)
	$(BIN)/llamayard pull smollm2
	exec $(BIN)/llamayard serve

install:
	@$(SETUP) $(EXTRAS)

test: install
	$(PYTEST) $(ARGS)

# No end-to-end test is quick, and importing their clients takes seconds.
test-quick: install
	$(PYTEST) -m quick --ignore tests/e2e $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

proto:
	@$(SETUP) dev
	scripts/proto.sh

bench: install
	$(BIN)/python -m benchmarks.race $(ARGS)

# ARGS may name extras whose native wheels are wanted too.
dist:
	@$(PYTHON) -u -m scripts.dist $(BUILD) $(ARGS)

# It does not depend on install, which fails while the lock contradicts pyproject.toml.
lock:
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" -o requirements.lock $(ARGS)
