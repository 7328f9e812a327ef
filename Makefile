PYTHON ?= python3
CORES ?= 4
BIN := .venv/bin
# Standard TensorRT and spconv come only where there is a GPU to use them.
EXTRAS ?= dev,$(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
# The release that the tests run on. Any from 2.11 works: make install TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
INSTALLED := .venv/.installed

.PHONY: install vehicle engines test test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$(EXTRAS)]'
	@# The metric's tests compare with the devkit, whose pins would hold NumPy back.
	$(BIN)/python -m pip install --quiet --no-deps nuscenes-devkit
	@# The stubs pin one release of TensorRT, and a few of their lines are not valid Python.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/stubs/package tensorrt-stubs==10.13.0.35.1
	sed -E 's/, in: /, inputs: /; /def add_scale_nd/s/: int\)/: int = 0)/' \
		.venv/stubs/package/tensorrt_bindings/tensorrt.pyi | sed '1i # mypy: ignore-errors' > .venv/stubs/tensorrt.pyi
	touch $@

# What a vehicle has: Python 3.10 and no torch. TensorRT-RTX stands in for the system's TensorRT.
vehicle: .vehicle/.installed

.vehicle/.installed: pyproject.toml
	test -x .vehicle/bin/python || micromamba create --yes --quiet --prefix $(CURDIR)/.vehicle \
		--override-channels --channel conda-forge python=3.10 pip
	.vehicle/bin/python -m pip install --quiet --no-compile --editable . tensorrt-rtx
	touch $@

engines: install
	$(BIN)/snakemake --cores $(CORES) engines

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/lint-imports
