# Another stack: make test VENV=.venv-2.11 TORCH=2.11.0 FBGEMM=1.6.0 TORCHREC=1.6.1
VENV ?= .venv
TORCH ?= 2.13.0
FBGEMM ?= 1.8.0
TORCHREC ?= 1.8.0

BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed-$(TORCH)-$(FBGEMM)-$(TORCHREC)

.PHONY: demo test lint benchmark gpu

demo: $(INSTALLED)
	$(BIN)/python -m compilepath demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/training.py

gpu: $(INSTALLED)
	PYTHON=$(BIN)/python scripts/gpu.sh

$(INSTALLED): pyproject.toml scripts/install.sh
	@echo "Installing torch $(TORCH), FBGEMM $(FBGEMM) and TorchRec $(TORCHREC) into $(VENV)"
	scripts/install.sh $(VENV) $(TORCH) $(FBGEMM) $(TORCHREC)
	rm -f $(VENV)/installed-*
	touch $@
