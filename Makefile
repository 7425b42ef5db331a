PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: demo demo-xpo test test-newest lint benchmark

demo demo-xpo: $(VENV)/.core
	$(BIN)/python -m jaxrl.launch $@ $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The quick tests with the newest release of everything, and no torch. PYTHON must be 3.12 or later.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test]"
	.venv-newest/bin/python -m pytest --numprocesses 2 --dist worksteal -m "not slow and not torch"

benchmark: $(VENV)/.dev .venv-trl/.ready
	$(BIN)/python benchmarks/compare.py --trl-python .venv-trl/bin/python "$(DATA)" $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("jaxrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python $(INSTALL) --editable ".[torch,test,lint]"
	@touch $@

.venv-trl/.ready: benchmarks/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python $(INSTALL) --requirement benchmarks/requirements.txt
	@touch $@
