PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PEERS := .venv-bench

.PHONY: install demo test bench

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/knob study --out runs/demo

$(PEERS)/.installed: pyproject.toml constraints.txt
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	touch $@

# One job alone: make bench OPTIONS="--only search"
bench: demo $(PEERS)/.installed
	$(PEERS)/bin/python -m knob_experiments.benchmarks $(OPTIONS)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile
