# Every target sets up its own environment. For another stack: make test STACK=2.11
# For any other versions: make test VENV=.venv-mine TORCH=2.12.0 FBGEMM=1.7.0 TORCHREC=1.7.0
STACK ?= 2.13

# torch, FBGEMM, TorchRec
VERSIONS_2.11 = 2.11.0 1.6.0 1.6.1
VERSIONS_2.13 = 2.13.0 1.8.0 1.8.0
VERSIONS_2.14 = 2.14.1 1.9.0 1.9.2
VERSIONS = $(or $(VERSIONS_$(STACK)),$(error STACK must be 2.11, 2.13 or 2.14))

VENV ?= .venv$(if $(filter-out 2.13,$(STACK)),-$(STACK))
TORCH ?= $(word 1,$(VERSIONS))
FBGEMM ?= $(word 2,$(VERSIONS))
TORCHREC ?= $(word 3,$(VERSIONS))

BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed-$(TORCH)-$(FBGEMM)-$(TORCHREC)

.PHONY: demo doctor test lint benchmark gpu simulate simulate-quick differential

demo: $(INSTALLED)
	$(BIN)/python -m compilepath demo

doctor: $(INSTALLED)
	$(BIN)/python -m compilepath doctor

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

differential: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m differential $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/training.py $(ARGS)

gpu: $(INSTALLED)
	PYTHON=$(BIN)/python scripts/gpu.sh

# The CUDA tests on a simulated GPU; see simulator/README.md. Its own tests leave CUDA spoiled, so they run apart.
SIMULATE = simulator/run $(BIN)/python -m pytest -p simcuda
SIMULATED = $(SIMULATE) tests/gpu -k "cuda and not hot_id" -n auto --maxprocesses 8 --dist worksteal

simulate: $(INSTALLED)
	$(SIMULATE) simulator/test_simulator.py
	$(SIMULATED) $(ARGS)

simulate-quick: $(INSTALLED)
	$(SIMULATED) -m quick $(ARGS)

$(INSTALLED): pyproject.toml scripts/install.sh
	@echo "Installing torch $(TORCH), FBGEMM $(FBGEMM) and TorchRec $(TORCHREC) into $(VENV)"
	scripts/install.sh $(VENV) $(TORCH) $(FBGEMM) $(TORCHREC)
	@rm -f $(VENV)/installed-*
	@touch $@
