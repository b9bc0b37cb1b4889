PYTHON ?= python3
VENV ?= .venv
CONFIG ?= config.yaml
BIN := $(VENV)/bin
TORCH := torch==2.13.0
VLLM := $(shell grep -o 'vllm==[0-9.]*' pyproject.toml)

# Packages are installed uncompiled, which is quicker only if Python keeps what it does compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-vllm lint soak setup setup-clients setup-vllm setup-agents

run: $(VENV)/.installed
	$(BIN)/outrider serve $(CONFIG)

test: setup setup-clients
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

test-vllm: setup-vllm
	.venv-vllm/bin/pytest -n 2 --dist loadgroup tests/vllm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: setup setup-agents
	$(BIN)/pytest -s -m soak tests/soak tests/deployments tests/k8s tests/engine/cuda

setup: $(VENV)/.installed-dev
setup-clients: .venv-clients/.installed
setup-vllm: .venv-vllm/.installed

# The coding agents of docs/agents.md. Without npm their tests skip.
setup-agents:
	test -x .tools/agents/node_modules/.bin/codex || ! command -v npm >/dev/null \
		|| npm install --silent --prefix .tools/agents @openai/codex@0.177 @anthropic-ai/claude-code@2.1 opencode-ai@1.19

# Looks for torch's CPU build, first where pip already looks: the default brings CUDA.
cpu-torch = $(1)/pip install -q --no-compile '$(TORCH)+cpu' 2>/dev/null \
	|| $(1)/pip install -q '$(TORCH)' --index-url https://download.pytorch.org/whl/cpu \
	|| echo "No CPU build of torch was found, so the default one is installed."

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	nvidia-smi -L >/dev/null 2>&1 || $(call cpu-torch,$(BIN))
	$(BIN)/pip install -q --no-compile -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	$(BIN)/pip install -q --no-compile --no-deps 'trl==1.20.*'  # only for the makers' chat templates
	touch $@

# It borrows torch and transformers from the main venv, which its own packages stay out of.
site = $$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')
.venv-clients/.installed: $(VENV)/.installed-dev
	$(PYTHON) -m venv .venv-clients
	echo "$(call site,$(VENV))" > "$(call site,.venv-clients)/main.pth"
	.venv-clients/bin/pip install -q --no-compile 'litellm==1.114.*' 'guidellm==0.8.*' 'lm-eval[api]==0.4.*'
	touch $@

# The official wheel, without the packages that only a GPU needs. pip is told not to mind them.
.venv-vllm/.installed: pyproject.toml tests/vllm/requirements.py
	$(PYTHON) -m venv .venv-vllm
	$(call cpu-torch,.venv-vllm/bin)
	.venv-vllm/bin/pip install -q --no-compile --no-deps '$(VLLM)'
	.venv-vllm/bin/python tests/vllm/requirements.py > .venv-vllm/requirements.txt
	.venv-vllm/bin/pip install -q --no-compile --no-warn-conflicts -r .venv-vllm/requirements.txt -e . \
		'triton==3.9.*' hypothesis pytest pytest-timeout pytest-xdist scipy 'trl==1.21.*'
	touch $@
