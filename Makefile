PYTHON ?= python3
OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
SEED ?= 0
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: install demo test test-quick lint bench gpu-check

install: .venv/.installed

# PyPI's torch for Linux brings gigabytes of CUDA libraries. Without a GPU, take the CPU build: from
# where pip already looks, else from PyTorch's own index.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install -q "$(TORCH)+cpu" 2>/dev/null || \
		$(BIN)/pip install -q "$(TORCH)+cpu" --extra-index-url https://download.pytorch.org/whl/cpu; \
	fi
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	touch $@

demo: install
	$(BIN)/shunt demo --out "$(OUT)" --seed $(SEED) $(FLAGS)

test: install
	$(BIN)/pytest -n 2

test-quick: install
	$(BIN)/pytest -n 2 -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/step.py

# Offline, on the Python that is active: a GPU machine has its own torch. Each part can be run alone, and writes
# its result to runs/gpu-check/ as it goes.
GPU_PARTS := gpu-ratio gpu-tests gpu-4B gpu-32B
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
.PHONY: $(GPU_PARTS)
gpu-check: $(GPU_PARTS)
gpu-ratio: CHECK = benchmarks/step.py --gpu 0.6B
gpu-tests: CHECK = -m pytest -v tests/test_gpu.py
gpu-4B: CHECK = benchmarks/step.py --gpu 4B
gpu-32B: CHECK = benchmarks/step.py --gpu 32B

$(GPU_PARTS):
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else '$@ needs a GPU')"
	mkdir -p runs/gpu-check
	PYTHONPATH="src:$$PYTHONPATH" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 \
		bash -o pipefail -c 'timeout 590 $(GPU_PYTHON) $(CHECK) 2>&1 | tee runs/gpu-check/$@.txt'
