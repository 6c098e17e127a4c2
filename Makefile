PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
PORT ?= 8000
BIN := .venv/bin

.PHONY: run test setup lint lock bench-demo bench-pages

run: setup
	@exec $(BIN)/turnlens up --port $(PORT)

test: setup
	$(BIN)/pytest $(ARGS)

setup: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	@test -n "$(PYTHON)" || { echo "Turnlens needs Python 3.11 or later. Name one with PYTHON=..." >&2; exit 2; }
	@echo "Installing into .venv. With torch, the first time takes a few minutes ..." >&2
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --constraint requirements.lock --editable ".[train,dev]" >&2
	@touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds. torch's local version is dropped, so that each machine takes its own build.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//' > requirements.lock

bench-demo: setup
	$(BIN)/python -m benchmarks.demo $(ARGS)

bench-pages: setup
	$(BIN)/python -m benchmarks.pages $(ARGS)
