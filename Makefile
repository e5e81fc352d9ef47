# Each target sets up its own environment in .venv. Only Python 3.15 or later and make are needed.
PYTHON ?= python3
PIP_OPTIONS ?=
BIN := .venv/bin

.PHONY: demo test lint bench docs

demo: .venv/.core
	@$(BIN)/veilsum demo

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup

lint: .venv/.test .venv/.torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.test .venv/.torch
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/.test .venv/.torch
	$(BIN)/python -m scripts.generate_api_reference > docs/reference.md
	$(BIN)/python -m scripts.generate_threat_model > docs/threat-model.md

# The latest torch is a CUDA build of several GB, so `make test` leaves it out and skips its tests.
.venv/.torch: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable '.[torch]'
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "veilsum needs Python 3.15 or later: run make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable .
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable '.[test,lint]'
	@touch $@ .venv/.core
