PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs notebooks bench

demo: .venv/installed
	$(BIN)/python -m pymc_postbayes.demo

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	rm -rf build/docs docs/generated
	$(BIN)/python -m sphinx --fail-on-warning --quiet docs build/docs

# Refreshes the stored outputs. The tests run the notebooks' code without storing anything.
notebooks: .venv/installed
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

bench: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "Python 3.12 or later is needed: run make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
