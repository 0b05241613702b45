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

test: $(VENV)/extra-test
	$(VENV)/bin/python -m pytest -q

test-external: $(VENV)/extra-test $(VENV)/extra-models $(VENV)/executorch
	$(VENV)/bin/python -m pytest -q -m external

bench: $(VENV)/peers
	$(VENV)/bin/python benchmarks/layers.py $(ARGS)

report: $(VENV)/peers $(VENV)/extra-models
	$(VENV)/bin/python benchmarks/report.py $(ARGS)

lint: $(VENV)/extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP_FILES)

check-kernels: $(VENV)/torch
	$(VENV)/bin/python tests/kernels/run.py

$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0 numpy ninja 'setuptools>=77'
	touch $@

# Only its reference ops are used. Its own requirements would replace torch.
$(VENV)/executorch: $(VENV)/torch
	$(PIP) --no-deps executorch==1.6.0 torchao==0.18.0
	$(PIP) flatbuffers pyyaml ruamel.yaml tabulate
	touch $@

$(VENV)/peers: $(VENV)/extra-peers
	$(VENV)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@

$(VENV)/built: $(VENV)/torch $(BUILD_INPUTS)
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/extra-%: $(VENV)/built
	$(PIP) $$($(VENV)/bin/python -c "from importlib.metadata import requires; \
		print(*(r.split(';')[0] for r in requires('torch_im2col') if r.endswith('\"$*\"')))")
	touch $@
