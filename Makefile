PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SEEDS ?= 200
FIRST_SEED ?= 1
READY := $(VENV)/.installed

.PHONY: help demo test test-fast lint test-node generate bench soak

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

demo: $(READY) ## Watch gpuguard work on a local cluster with simulated GPU nodes
	@$(BIN)/gpuguard sandbox demo

test: $(READY) ## Run the tests, on real API servers
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-fast: $(READY) ## Run the tests that need no control plane
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not control_plane and not node'

lint: $(READY) ## Check style, types, layers and generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.generate --check

generate: $(READY) ## Rewrite the CRDs, the values schema and the reference pages from the code
	$(BIN)/python -m scripts.generate

test-node: $(READY) ## As root: build the image and install the chart on a real kubelet
	$(BIN)/pytest -m node tests/node

bench: $(READY) ## Measure the figures in docs/performance.md; takes about an hour
	for name in webhook abuse cache planning evictions rollout; do $(BIN)/python -m benchmarks.$$name || exit; done

soak: $(READY) ## Run rollouts under random faults: SEEDS=200 FIRST_SEED=1
	$(BIN)/python -m tests.soak --seeds $(SEEDS) --first-seed $(FIRST_SEED)
