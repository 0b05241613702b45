# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

BUILD_INPUTS := setup.py pyproject.toml $(shell find csrc -type f)
CPP_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h')
PIP := $(VENV)/bin/python -m pip install --quiet

.PHONY: demo test test-external bench report lint check-kernels

demo: $(VENV)/built
	$(VENV)/bin/python -m torch_im2col

test: $(VENV)/group-test
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q --numprocesses=2 --dist=worksteal

test-external: $(VENV)/group-test $(VENV)/group-models $(VENV)/executorch
	$(VENV)/bin/python -m pytest -q -m external

bench: $(VENV)/peers
	$(VENV)/bin/python benchmarks/layers.py $(ARGS)

report: $(VENV)/peers $(VENV)/group-models
	$(VENV)/bin/python benchmarks/report.py $(ARGS)

lint: $(VENV)/group-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP_FILES)

check-kernels: $(VENV)/built
	$(VENV)/bin/python tests/kernels/run.py

$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb')); \
		print(*project['build-system']['requires'], sep='\n')" > $(VENV)/requirements.txt
	$(PIP) numpy --requirement $(VENV)/requirements.txt
	touch $@

# Only its reference ops are used. Its own requirements would replace torch.
$(VENV)/executorch: $(VENV)/torch
	$(PIP) --no-deps executorch==1.7.0 torchao==0.18.0
	$(PIP) flatbuffers pyyaml ruamel.yaml tabulate
	touch $@

$(VENV)/peers: $(VENV)/group-peers
	$(VENV)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@

$(VENV)/built: $(VENV)/torch $(BUILD_INPUTS)
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/group-%: $(VENV)/built
	$(PIP) --group $*
	touch $@
