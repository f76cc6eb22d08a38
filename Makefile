PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SEEDS ?= 200
FIRST_SEED ?= 1
JOBS ?= 1
IMAGE ?= gpuguard
READY := $(VENV)/.installed

.PHONY: help demo test test-fast lint test-node test-vm test-exhaustive generate lock dist bench soak

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(READY): pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements/dev.txt --editable '.[dev]'
	@touch $@

demo: $(READY) ## Watch gpuguard work on a local cluster with simulated GPU nodes
	@$(BIN)/gpuguard sandbox demo

test: $(READY) ## Run the tests, on real API servers
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-fast: $(READY) ## Run the tests that need no control plane
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not control_plane and not node and not vm'

lint: $(READY) ## Check style, types, layers and generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.generate --check

generate: $(READY) ## Rewrite the CRDs, the values schema and the reference pages from the code
	$(BIN)/python -m scripts.generate

lock: LOCK = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
lock: $(READY) ## Pin every dependency in requirements/; FLAGS=--upgrade takes the newest
	$(LOCK) $(FLAGS) --generate-hashes --output-file requirements/image.txt --extra sandbox pyproject.toml
	$(LOCK) $(FLAGS) --generate-hashes --output-file requirements/build.txt --group build
	$(LOCK) $(FLAGS) --constraints requirements/image.txt --output-file requirements/dev.txt --extra dev pyproject.toml

dist: $(READY) ## Build the wheel, the chart, install.yaml, an SBOM and checksums: IMAGE=REPOSITORY
	rm -rf dist
	$(BIN)/python -m scripts.dist --image '$(IMAGE)' dist

test-exhaustive: $(READY) ## Run the rest: more seeds and flavours, the last release, packaging
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m exhaustive

test-node: $(READY) ## As root: build the image and install the chart on a real kubelet
	$(BIN)/pytest -m node tests/node

test-vm: $(READY) ## As root: reboot a node in a virtual machine; needs QEMU
	$(BIN)/pytest --exitfirst --durations 0 -m vm tests/vm

bench: $(READY) ## Measure the figures in docs/performance.md; takes about an hour. TRACE=jobs.csv
	for name in webhook abuse cache planning rollout; do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.lost_work $(TRACE)

soak: $(READY) ## Run rollouts under random faults: SEEDS=200 FIRST_SEED=1 JOBS=1
	$(BIN)/python -m tests.soak --seeds $(SEEDS) --first-seed $(FIRST_SEED) --jobs $(JOBS)
