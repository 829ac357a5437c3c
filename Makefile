# CUDA=cu12 is for the V100, and for drivers older than 580. Either build also runs on a CPU.
CUDA ?= cu13
PYTHON ?= python3
VENV ?= .venv

BIN = $(VENV)/bin
# uv finds or downloads the Python of .python-version. If it is not on the PATH, any python3 installs it in .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Without bytecode, each rank would compile torch and MLflow again wherever it cannot write to the environment.
INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python
# Only PyTorch 2.14's CUDA 12.6 build still has kernels for the V100, and uv knows where that is kept.
TORCH_cu12 = $(INSTALL) --torch-backend cu126 torch==2.14.1 torchvision==0.29.1
# An environment keeps the build that it was made with.
MADE_WITH := $(shell cat $(VENV)/installed 2>/dev/null)
ifeq ($(origin CUDA),file)
CUDA := $(or $(MADE_WITH),$(CUDA))
endif
ifneq ($(or $(MADE_WITH),$(CUDA)),$(CUDA))
$(error $(VENV) holds the $(MADE_WITH) build; remove it to install $(CUDA))
endif

.PHONY: install demo test lint

install: $(VENV)/installed

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

$(VENV)/installed: pyproject.toml .python-version | $(UV)
	@case "$(CUDA)" in cu12|cu13) ;; *) echo "CUDA must be cu13 or cu12, not $(CUDA)"; exit 2;; esac
	@$(BIN)/python -V 2>/dev/null | grep -qF "Python $$(cat .python-version)." || $(UV) venv --quiet --seed $(VENV) || \
		{ echo "Remove $(VENV) if it holds another Python; else install Python $$(cat .python-version)"; exit 2; }
	$(TORCH_$(CUDA))
	$(INSTALL) --editable '.[$(CUDA),dev]'
	@echo $(CUDA) > $@

demo: install
	$(BIN)/supcon-mpl demo

test: install
	@$(BIN)/python -m compileall -q toolkit shards # the tests start many processes
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
