PYTHON ?= python3
PIP := .venv/bin/python -m pip install --quiet
# Each process takes a run of neighbouring tests, which share imports, servers and data.
PYTEST := .venv/bin/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
# The kernel is compiled on install, so a change to it installs again.
INSTALL_INPUTS := pyproject.toml setup.py $(shell find wdsloader -name '*.[ch]')

.PHONY: demo quick test lint gpu

demo: .venv/.installed
	.venv/bin/wdsloader demo

quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# It installs nothing, since GPU machines often have their own torch and no network.
gpu: GPU_PYTHON = $(if $(wildcard .venv/.installed-dev),.venv/bin/python,$(PYTHON))
gpu:
	-$(GPU_PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(GPU_PYTHON) .ci/gpu.py $(FLAGS)

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(INSTALL_INPUTS) | .venv/bin/python
	$(PIP) --editable .
	touch $@

# moto gets a step of its own: resolved together with s3fs, pip backtracks for minutes.
.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[dev,s3,gcs,hf,ray]'
	$(PIP) 'moto[s3]' flask flask-cors \
		"botocore==$$(.venv/bin/python -c 'import botocore; print(botocore.__version__)')"
	touch $@
