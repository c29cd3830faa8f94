PYTHON ?= python3
BIN := .venv/bin
LOWEST := build/lowest
PYTEST := -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: demo test test-lowest lint docs notebooks bench

demo: .venv/installed
	$(BIN)/python -m pymc_postbayes.demo

test: .venv/installed
	$(BIN)/python $(PYTEST)

# The same tests on the floors in pyproject.toml. Compiled code is kept apart from that of .venv.
test-lowest: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(LOWEST) \
		--resolution lowest-direct --requirements pyproject.toml --extra test
	NUMBA_CACHE_DIR=$(abspath $(LOWEST))/numba \
		PYTENSOR_FLAGS=base_compiledir=$(abspath $(LOWEST))/pytensor $(LOWEST)/bin/python $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ruff check --preview --select PLC2701,SLF001 pymc_postbayes
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/deptry .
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
