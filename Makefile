PYTHON ?= python3
VENV ?= .venv
CONFIG ?= config.yaml
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: run test lint soak setup

run: $(VENV)/.installed
	$(BIN)/outrider serve $(CONFIG)

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: setup
	$(BIN)/pytest -s -m soak tests/soak

setup: $(VENV)/.installed-dev

# Without a GPU, look for torch's CPU build, first where pip already looks: the default brings CUDA.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	nvidia-smi -L >/dev/null 2>&1 \
		|| $(BIN)/pip install -q '$(TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install -q '$(TORCH)' --index-url https://download.pytorch.org/whl/cpu \
		|| echo "No CPU build of torch was found, so the default one is installed."
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
