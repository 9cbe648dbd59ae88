# Every target sets up what it needs. `make help` lists them.
STACK ?= cuda12
PREFIX ?= .stacks/$(STACK)
PYTHON ?= python3
DOCKER ?= docker
VENV ?= .venv
# Each worker of `make test` builds a cpu stack of its own.
WORKERS ?= 2
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
LOCK_FOLDER := $(if $(filter cuda12,$(STACK)),.,$(if $(filter cuda13 cpu,$(STACK)),stacks/$(STACK),$(STACK)))

.DEFAULT_GOAL := help
.PHONY: help verify test-fast test test-jobs test-stacks test-arm test-gpu test-containers test-cluster docker-image apptainer-image lint docs benchmark lock lock-dev clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(VENV)/ready: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

verify: $(VENV)/ready ## Build a stack from its lock and verify it (STACK=cuda12, cuda13 or cpu)
	$(BIN)/envkit sync --stack $(STACK) --prefix $(PREFIX) --yes
	$(BIN)/envkit verify --stack $(STACK) --prefix $(PREFIX)

test-fast: $(VENV)/ready ## Run the tests that need no network and no real environment, in a minute or two
	$(PYTEST) -m 'not slow' --numprocesses auto --maxprocesses 8 --dist worksteal

test: $(VENV)/ready ## Run the tests that need no GPU, among them a real build of the cpu stack (WORKERS=2)
	$(PYTEST) -m 'not (gpu or stacks or jobs or containers or cluster or arm)' --numprocesses $(WORKERS) --dist loadgroup

test-jobs: $(VENV)/ready ## Make real torch jobs hang and fail, and test hang, run --watch and explain on them
	$(PYTEST) -m jobs

test-stacks: $(VENV)/ready ## Build every stack, also with conda and conda-lock, and compile the ops
	$(PYTEST) -m stacks

test-arm: $(VENV)/ready ## Lock for Arm, and install that lock with an envkit that runs under qemu (Debian)
	.ci/need qemu-user-static libc6-arm64-cross
	$(PYTEST) -m arm

test-gpu: $(VENV)/ready ## Run the GPU tests against ENVKIT_TEST_PYTHON, any Python that has torch
	$(PYTEST) -m gpu tests/gpu

test-containers: $(VENV)/ready ## Build both images with buildah and Apptainer, and test them (Debian, as root)
	.ci/need buildah podman runc mmdebstrap uidmap slurm-wlm munge iproute2 libpmix-dev openssh-server
	ENVKIT_TEST_STACK=$(if $(filter file,$(origin STACK)),cpu,$(STACK)) $(PYTEST) -m containers

test-cluster: $(VENV)/ready ## Start a two-node Slurm cluster, and test cluster, sbatch and lint on it (Debian, as root)
	.ci/need slurm-wlm munge iproute2 libpmix-dev openssh-server lmod mpich openmpi-bin
	$(PYTEST) -m 'cluster and not containers'

docker-image: ## Build the Docker image envkit:STACK (BUILD_ARGS passes more options)
	$(DOCKER) build -f docker/Dockerfile -t envkit:$(notdir $(STACK)) --build-arg STACK=$(STACK) \
		--build-arg LOCK_SHA256=$$(sh docker/lock-hash.sh $(LOCK_FOLDER)) $(BUILD_ARGS) .

apptainer-image: ## Build the Apptainer image envkit.sif (BUILD_ARGS passes more options)
	apptainer build --force --build-arg STACK=$(STACK) $(BUILD_ARGS) envkit.sif apptainer/envkit.def

lint: $(VENV)/ready ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/ready ## Generate the manual's page of rules
	$(BIN)/python -c 'from envkit.rules.registry import reference; print(reference(), end="")' >docs/rules.md

benchmark: $(VENV)/ready ## Run the benchmarks; each prints its table
	for name in benchmarks/[a-z]*.py; do $(BIN)/python -m benchmarks.$$(basename $$name .py) || exit; done

lock: $(VENV)/ready ## Lock the three stacks again (UPGRADE=--upgrade releases the pins)
	$(BIN)/envkit lock stacks/cuda12 --output . $(UPGRADE)
	$(BIN)/envkit lock stacks/cuda13 $(UPGRADE)
	$(BIN)/envkit lock stacks/cpu $(UPGRADE)
	sed -i -E "s/:-[0-9a-f]{64}/:-$$(sh docker/lock-hash.sh .)/" docker/Dockerfile

lock-dev: ## Pin the development requirements, and those of envkit in the images, again
	$(BIN)/uv pip compile --quiet --system-certs --universal --python-version 3.10 --no-header --no-annotate \
		--extra lock pyproject.toml requirements-dev.in --output-file requirements-dev.txt
	$(BIN)/uv pip compile --quiet --system-certs --python-platform linux --python-version 3.10 --no-header --no-annotate \
		--generate-hashes --constraint requirements-dev.txt pyproject.toml --output-file docker/requirements.txt

clean: ## Delete the built stacks, images and tools
	rm -rf .stacks $(VENV) dist *.sif
