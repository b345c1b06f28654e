PYTHON ?= python3
EXTRAS := examples,gridworld,math,mcp,molecules,openai,quantize,ray,self-play,wandb,web
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint requirements.lock

.PHONY: install install-all demo test lint lock docs

install: .venv/.installed
install-all: .venv/.installed-all

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements.lock | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@

.venv/.installed-all: .venv/.installed
	$(PIP) --editable '.[dev,$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/apprentice train quickstart --out runs/quickstart --set updates=8

test: install
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/write_settings.py

# Needs uv. Torch pins its own CUDA libraries, which differ from build to build.
lock:
	uv pip compile pyproject.toml --all-extras --universal --quiet --no-annotate --no-header \
		| grep -Ev '^(nvidia|cuda|triton)' > requirements.lock
