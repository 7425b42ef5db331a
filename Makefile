PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: demo demo-xpo demo-vision chain test test-newest lint benchmark frontier

demo demo-xpo demo-vision: $(VENV)/.core
	$(BIN)/python -m jaxrl.launch $@ $(ARGS)

# DATA is the data folder of a LLaMA-Factory checkout.
chain: $(VENV)/.core
	$(BIN)/python -m jaxrl.launch chain-sft "data.train=$(DATA)/alpaca_en_demo.json" $(ARGS)
	$(BIN)/python -m jaxrl.launch chain-reward "data.train=$(DATA)/dpo_en_demo.json" $(ARGS)
	$(BIN)/python -m jaxrl.launch chain-ppo "data.train=$(DATA)/alpaca_en_demo.json" $(ARGS)
	$(BIN)/python -m jaxrl.launch chain-xpo "data.train=$(DATA)/alpaca_en_demo.json" $(ARGS)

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

frontier: $(VENV)/.dev
	$(BIN)/python $(INSTALL) matplotlib
	$(BIN)/python benchmarks/frontier.py $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("jaxrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core tests/requirements.txt
	$(BIN)/python $(INSTALL) --editable ".[torch,test,lint]" --requirement tests/requirements.txt
	@touch $@

.venv-trl/.ready: benchmarks/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python $(INSTALL) --requirement benchmarks/requirements.txt
	@touch $@
