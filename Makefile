PYTHON ?= python3
# cpu, cublas, metal, vulkan or hipblas. Left empty, it stays what the last install used.
BUILD_TYPE ?=
EXTRAS ?= audio speech image ray dev

BIN := .venv/bin
SETUP := $(PYTHON) -u scripts/install.py $(if $(BUILD_TYPE),--build-type $(BUILD_TYPE))

.PHONY: run install test lint proto bench

# Installs no extras, so that the first start is short.
run:
	@$(SETUP)
	$(BIN)/llamayard pull smollm2
	exec $(BIN)/llamayard serve

install:
	@$(SETUP) $(EXTRAS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

proto:
	@$(SETUP) dev
	scripts/proto.sh

bench: install
	$(BIN)/python -m benchmarks.race $(ARGS)
