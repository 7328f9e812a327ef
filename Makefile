# ONNX Runtime and TensorRT have no build for a later Python than the one in .python-version.
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
CORES ?= 4
BIN := .venv/bin
# Standard TensorRT and spconv come only where there is a GPU to use them.
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu)
EXTRAS ?= dev,$(or $(GPU_EXTRA),cpu)
# The release that the tests run on. Any from 2.11 works: make install TORCH=torch==2.11.0
TORCH ?= torch==2.16.0
# Which tests `make test` runs, as a marker expression of pytest. CI sets it to `not slow`, to end within its time.
MARKERS ?=
# For `make check`. Each of their files takes under 20 seconds of CPU.
QUICK_TESTS := tests/config tests/loading tests/passes tests/pipeline \
	tests/test_docs.py tests/test_layout.py tests/test_stages.py \
	tests/backends/test_profiles.py tests/backends/test_runners.py \
	tests/export/test_exporter.py tests/export/test_refusals.py tests/quantize/test_graphs.py \
	tests/report/test_terminal.py tests/verify/test_agreement.py tests/verify/test_comparator.py \
	tests/verify/test_metrics.py tests/verify/test_tasks.py
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# These files say that .venv has what a deploy needs, and that it has the tests' and the linters' packages too.
DEPLOYABLE := .venv/.deployable
INSTALLED := .venv/.installed

.PHONY: install vehicle older engines check test test-older lint

install: $(INSTALLED)

define install_with_extras
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.$(if $(1),[$(1)])'
	touch $(DEPLOYABLE)
endef

$(DEPLOYABLE): pyproject.toml
	$(call install_with_extras,$(GPU_EXTRA))

$(INSTALLED): pyproject.toml
	$(call install_with_extras,$(EXTRAS))
	@# The metric's tests compare with the devkit, whose pins would hold NumPy back.
	$(BIN)/python -m pip install --quiet --no-deps nuscenes-devkit
	@# The stubs pin one release of TensorRT, and a few of their lines are not valid Python.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/stubs/package tensorrt-stubs==10.13.0.35.1
	sed -E 's/, in: /, inputs: /; /def add_scale_nd/s/: int\)/: int = 0)/' \
		.venv/stubs/package/tensorrt_bindings/tensorrt.pyi | sed '1i # mypy: ignore-errors' > .venv/stubs/tensorrt.pyi
	touch $@

define create_with_python
	test -x $(@D)/bin/python || micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) \
		--override-channels --channel conda-forge python=$(1) pip
endef

# What a vehicle has: Python 3.10 and no torch. TensorRT-RTX stands in for the system's TensorRT.
vehicle: .vehicle/.installed

.vehicle/.installed: pyproject.toml
	$(call create_with_python,3.10)
	.vehicle/bin/python -m pip install --quiet --no-compile --editable . tensorrt-rtx
	touch $@

# The workflow's oldest Python, with spconv and a torch that has TorchScript. It waits, since micromamba locks its cache.
older: .older/.installed

.older/.installed: pyproject.toml | vehicle
	$(call create_with_python,3.11)
	.older/bin/python -m pip install --quiet --no-compile torch==2.13.0 --editable '.[cpu]' pytest triton
	touch $@

engines: $(DEPLOYABLE)
	$(BIN)/stagecast run --cores $(CORES) engines

check: lint
	$(PYTEST) -m 'not slow' $(QUICK_TESTS)

test: install
	$(PYTEST) -m '$(MARKERS)'

test-older: older
	.older/bin/python -m pytest -m older_stack tests/lidar/test_sparse.py tests/export/test_torch_internals.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/lint-imports
