PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
FLOORS ?= build/floors
FLOOR_TESTS ?= tests/base tests/dialects tests/ir tests/frontend/fx tests/test_docs.py \
	tests/lowering/test_targets.py tests/lowering/test_writer.py tests/runtime/test_runner.py \
	tests/runtime/generation/test_decoding.py tests/compatibility/test_stored_files.py

.PHONY: demo test test-long test-gpu test-commands test-floors lint tensorrt clean

demo: $(VENV)/.checkpoint
	$(BIN)/python examples/make_tiny_checkpoint.py out/tiny-llama
	$(BIN)/opt-tool out/tiny-llama --pass=tp-shard --ranks 3 --verify -o out/m.onnx
	$(BIN)/meshwright-run out/m.plan.json --chat "What is the capital of France?" --max-new-tokens 32

test: export MESHWRIGHT_RULE_COVERAGE := $(CURDIR)/build/fired-rules.txt
test: $(VENV)/.dev
	@mkdir -p build && : > "$$MESHWRIGHT_RULE_COVERAGE"
	$(BIN)/lint-imports --no-cache
	$(BIN)/lit --succinct --verbose tests/lit
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=loadfile
	$(BIN)/python tests/rule_coverage.py

# Every case of the sweeps, of which `make test` runs a sample.
test-long: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses=auto --long tests/sweeps

# What needs a GPU. Tests of several ranks need as many GPUs, and TensorRT's need `tensorrt`.
test-gpu: $(VENV)/.dev
	$(PIP) --editable '.[gpu]'
	$(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(PIP) 'onnxruntime-gpu[cuda,cudnn]'
	$(BIN)/pytest --quiet -rs --gpu tests/runtime/gpu

# `make test` forks lit's commands from one process, to be quick. This starts the installed ones.
test-commands: $(VENV)/.dev
	$(BIN)/lit --succinct --verbose -Dcold tests/lit

# The tests that lean most on onnx, onnxruntime and torch, with the oldest versions that we allow.
test-floors: $(FLOORS)/.ready
	$(FLOORS)/bin/lit --succinct --verbose tests/lit
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=loadfile \
		$(FLOOR_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/basedpyright --pythonpath $(BIN)/python

# TensorRT-RTX is proprietary, so it is installed only on request. Its tests skip without it.
tensorrt: $(VENV)/.base
	$(PIP) --editable '.[tensorrt]'

clean:
	rm -rf build dist out *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed; name it, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	@touch $@

# torch goes first and pinned, so that no other package chooses a build of it.
$(VENV)/.checkpoint: $(VENV)/.base
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[checkpoint]' transformers==5.27.1
	@touch $@

$(VENV)/.dev: $(VENV)/.checkpoint
	$(PIP) --editable '.[dev]'
	@touch $@

# PyPI's torch is a CUDA build of several gigabytes, so this takes conda-forge's for the CPU: 2.11,
# or else the one before it. uv then installs the lowest version of each dependency.
$(FLOORS)/.ready: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(FLOORS)) --override-channels --channel conda-forge \
		python=3.12 pip 'pytorch>=2.10,<2.12=cpu_generic*'
	$(FLOORS)/bin/python -m pip install --quiet uv expecttest filecheck hypothesis lit pytest pytest-xdist
	$(FLOORS)/bin/uv pip install --quiet --python $(FLOORS)/bin/python --resolution lowest-direct \
		--upgrade-package numpy --editable . onnxscript==0.7.2 transformers==5.27.1
	@touch $@
