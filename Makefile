PYTHON ?= python3
PORT ?= 3000
BIN := .venv/bin
READY := .venv/.installed
export DAGSTER_HOME ?= $(CURDIR)/.dagster
INSTANCE := $(DAGSTER_HOME)/dagster.yaml

.PHONY: sample test test-torch setup ui lint bench bench-tiny soak model

sample: $(READY) $(INSTANCE)
	$(BIN)/dagster asset materialize --select fruit_sft

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal

test-torch: .venv-torch/.installed
	.venv-torch/bin/pytest -n 2 --dist worksteal $$(grep -rlE --include='test_*.py' 'importorskip\("(torch|transformers)"' tests)

setup: $(READY)

ui: $(READY) $(INSTANCE)
	PATH="$(CURDIR)/$(BIN):$$PATH" dagster dev --workspace workspace.yaml --host 127.0.0.1 --port $(PORT)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(READY)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.reader

bench-tiny: $(READY) .venv-torch/.installed
	$(BIN)/python -m benchmarks.tiny --peers .venv-torch/bin/python

soak: $(READY)
	$(BIN)/python -m tests.building.soak 200

model: $(READY)
	$(BIN)/python -m tests.building.model 2000

$(READY): pyproject.toml hatch_build.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-torch/.installed: pyproject.toml hatch_build.py
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet --editable '.[torch-tests]'
	touch $@

$(INSTANCE):
	mkdir -p "$(DAGSTER_HOME)"
	printf 'telemetry:\n  enabled: false\nnux:\n  enabled: false\n' > "$@"
