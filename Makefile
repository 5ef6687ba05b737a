# PYTHON is the interpreter that the virtual environment is made from.
# TORCH=rocm, cpu or pypi chooses the wheel, when PYTHON has no torch of its own.
PYTHON ?= python3
TORCH ?= $(if $(wildcard /dev/kfd),rocm,pypi)
VENV ?= .venv

TORCH_VERSION := 2.13.0
INDEX_rocm := --index-url https://download.pytorch.org/whl/rocm7.2
INDEX_cpu := --index-url https://download.pytorch.org/whl/cpu
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
READY := $(VENV)/.ready-$(TORCH)

FIND_TORCH := import importlib.util, pathlib; print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
OTHER_REQUIREMENTS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  print(*(r for r in project["dependencies"] + sum(project["optional-dependencies"].values(), []) if not r.startswith("torch==")), sep="\n")
REPORT_TORCH := import sys, torch; version = torch.__version__; print("Using torch", version); \
  version.startswith("$(TORCH_VERSION)") or print("Only torch $(TORCH_VERSION) is tested; run `make test`."); \
  "$(TORCH)" != "rocm" or torch.version.hip or print("It was already installed, and is no ROCm build. Remove it to get one.")

.PHONY: quickstart setup test test-all test-quick lint benchmark benchmark-gpu

quickstart: $(READY)
	@$(BIN)/monarch-slurm run recipes/tiny.yaml cluster.device=cpu

setup: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -n 3 --dist worksteal -m "not long"

# accelerate comes after torch, or pip would choose one.
test-all: $(READY)
	$(PIP) accelerate
	$(BIN)/python -m pytest -n 3 --dist worksteal

test-quick: $(READY)
	$(BIN)/python -m pytest -n 2 -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m tests.benchmarks.throughput
	$(BIN)/python -m tests.benchmarks.loading
	$(BIN)/python -m tests.benchmarks.preparing
	$(BIN)/python -m tests.benchmarks.saving
	$(BIN)/python -m tests.benchmarks.million_calls
	$(BIN)/python -m tests.benchmarks.recovery --only ours goodput large
	$(BIN)/python -m tests.benchmarks.scale
	$(BIN)/python -m tests.benchmarks.month
	$(BIN)/python -m tests.benchmarks.commands
	$(BIN)/python -m tests.benchmarks.telemetry
	$(BIN)/python -m tests.benchmarks.quick_check

benchmark-gpu: $(READY)
	$(BIN)/python -m tests.benchmarks.throughput --gpu
	$(BIN)/python -m tests.benchmarks.loading --gpu

# The package goes in without its dependencies, or pip would replace a site's own torch.
# The others go in first, or pip would count the site's copies and leave out their commands.
$(READY): pyproject.toml
	@test -n "$(filter rocm cpu pypi,$(TORCH))" || { echo "TORCH must be rocm, cpu or pypi."; exit 2; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11) and "Python 3.11 is needed. Name one with PYTHON=python3.11.")'
	@echo "Setting up $(VENV) ..."
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -c '$(OTHER_REQUIREMENTS)' >$(VENV)/requirements.txt
	@$(PIP) -r $(VENV)/requirements.txt
	@if $(BIN)/python -c '$(FIND_TORCH)' >/dev/null 2>&1; then :; \
	elif found=$$($(PYTHON) -c '$(FIND_TORCH)' 2>/dev/null); then \
	  echo "$$found" >"$$($(BIN)/python -c '$(SITE_PACKAGES)')/site-torch.pth"; \
	else $(PIP) torch==$(TORCH_VERSION) $(INDEX_$(TORCH)); fi
	@$(PIP) --no-deps --editable .
	@$(BIN)/python -c '$(REPORT_TORCH)'
	@touch $@
