PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-slow lint format

demo: $(INSTALLED) ## Train a real model with a whole swarm on this machine. Pass flags as ARGS="--tiny".
	@$(BIN)/pulse-swarm demo $(ARGS)

test: $(INSTALLED) ## Everything that needs no download.
	$(BIN)/pytest $(ARGS)

test-slow: $(INSTALLED) ## The tests that download a model, or take minutes or gigabytes.
	$(BIN)/pytest -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12")'
	@echo "Setting up .venv. The first time, this takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@
