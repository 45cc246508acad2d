PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo test test-all lint bench bench-all bench-link

demo: .venv/.installed
	$(BIN)/abreast launch --cpu -n 2 examples/train_gpt.py

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.developing
	$(BIN)/abreast launch -n 2 benchmarks/step.py

bench-all: .venv/.developing
	$(BIN)/abreast launch -n 2 benchmarks/step.py --workloads small wide transformer conv many --rounds 21 --seconds 0.4
	$(BIN)/abreast launch --cpu -n 2 benchmarks/collectives.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/loader.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/sampler.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/overheads.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/sequence.py
	$(BIN)/python benchmarks/checkpoint.py

bench-link: .venv/.developing
	$(BIN)/python benchmarks/slow_link.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
