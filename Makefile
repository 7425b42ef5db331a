PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The faster releases of JAX need Python 3.12. Where PYTHON is older, the demos use a newer one if the machine has any.
NEWER_PYTHON := $(shell for python in $(PYTHON) python3.13 python3.12 "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.1[23].*/bin/python; do \
	"$$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo "$$python" && exit; done)
JAX_VENV := $(VENV)$(if $(filter-out $(PYTHON),$(NEWER_PYTHON)),-jax)
INSTALL := -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
OLDEST := .venv-oldest/bin/python
OLDEST_EXTRAS := --extra torch --extra datasets --extra math --extra tensorboard --extra wandb

.PHONY: demo demo-xpo demo-vision chain reasoning distillation test test-long test-system test-browser test-notebook test-vllm test-install test-newest test-oldest lint docs soak tpu-compile benchmark benchmark-long benchmark-job benchmark-accelerator benchmark-scaling benchmark-episodes benchmark-overlap frontier

demo demo-xpo: $(JAX_VENV)/.core
	$(JAX_VENV)/bin/python -m jaxrl.launch $(@:demo%=quickstart%) $(ARGS)

demo-vision: $(JAX_VENV)/.core
	$(JAX_VENV)/bin/python -m jaxrl.launch $@ $(ARGS)

# With DATA, the data folder of a LLaMA-Factory checkout, it trains on that tool's demo sets instead.
ifndef DATA
chain: $(VENV)/.plots
	$(BIN)/python benchmarks/chain.py $(ARGS)
else
chain: $(VENV)/.core
	$(BIN)/python -m jaxrl.launch chain-sft "data.train=$(DATA)/alpaca_en_demo.json" $(ARGS)
	$(BIN)/python -m jaxrl.launch chain-reward "data.train=$(DATA)/dpo_en_demo.json" $(ARGS)
	$(BIN)/python -m jaxrl.launch chain-ppo "data.train=$(DATA)/alpaca_en_demo.json" $(ARGS)
	$(BIN)/python -m jaxrl.launch chain-xpo "data.train=$(DATA)/alpaca_en_demo.json" $(ARGS)
endif

reasoning: $(VENV)/.plots
	$(BIN)/python benchmarks/reasoning.py $(ARGS)

distillation: $(VENV)/.dev
	$(BIN)/python benchmarks/distillation.py $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not long and not system and not browser and not notebook and not vllm" $(ARGS)

test-long: $(VENV)/.dev
	$(PYTEST) -m "long and not vllm" $(ARGS)

test-system: $(VENV)/.dev
	$(PYTEST) -m "system and not long and not vllm" $(ARGS)

# It needs Chromium on PATH, as `chromium`.
test-browser: $(VENV)/.dev
	$(BIN)/python -m pytest tests/run/test_report.py -m browser

test-notebook: $(VENV)/.dev
	$(PYTEST) tests/test_notebooks.py $(ARGS)

# JAXRL_TEST_VLLM may name another environment for the server. ARGS='-m vllm' adds the long tests.
test-vllm: $(VENV)/.dev $(if $(JAXRL_TEST_VLLM),,.venv-vllm/.ready)
	$(BIN)/python -m pytest tests/vllm -m "vllm and not long" $(ARGS)

test-install:
	PYTHON=$(PYTHON) NEWER_PYTHON=$(NEWER_PYTHON) tests/install.sh

docs: $(VENV)/.core
	$(BIN)/python docs/generate.py

soak: $(VENV)/.dev
	for trial in kills endurance; do for backend in jax torch; do $(BIN)/python benchmarks/soak.py $$trial $$backend || exit; done; done

tpu-compile: .venv-tpu/.ready
	.venv-tpu/bin/python benchmarks/tpu_compile.py $(ARGS)
	.venv-tpu/bin/python benchmarks/tpu_compile.py --cuda $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The quick tests with the newest release of everything, and no torch. PYTHON must be 3.12 or later.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet uv
	.venv-newest/bin/python -m uv pip install --quiet --upgrade $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode) --editable ".[test]"
	.venv-newest/bin/python -m pytest --numprocesses 2 --dist worksteal -m "not slow and not long and not system and not torch and not browser and not notebook and not vllm"

# A chosen set with the oldest release of each dependency that pyproject.toml allows. ARGS=tests runs all but the long.
test-oldest: .venv-oldest/.ready
	JAXRL_TEST_OLDEST=1 $(OLDEST) -m pytest --numprocesses 2 --dist worksteal -rs -m "not long and not browser and not notebook and not vllm" $(or $(ARGS),@tests/oldest.txt)

# JAX runs in the demos' environment, and each peer in its own.
SIDES := jax=$(JAX_VENV) trl=.venv-trl-current transformers=.venv-trl-current trl-1.12=.venv-trl $(if $(NEWER_PYTHON),tunix=.venv-tunix)
PYTHONS := $(SIDES:%=--python %/bin/python)

benchmark benchmark-long: $(VENV)/.dev $(JAX_VENV)/.core .venv-trl/.ready .venv-trl-current/.ready $(if $(NEWER_PYTHON),.venv-tunix/.ready)
	$(BIN)/python benchmarks/compare.py "$(DATA)" $(if $(filter %-long,$@),--works long) $(PYTHONS) $(ARGS)

benchmark-job: $(VENV)/.dev $(JAX_VENV)/.core .venv-trl-current/.ready
	$(BIN)/python benchmarks/whole_job.py "$(DATA)" $(PYTHONS) $(ARGS)

# It installs nothing, and runs in the first of these Pythons that has jaxrl.
benchmark-accelerator:
	@for python in $(PYTHON) $(BIN)/python $(JAX_VENV)/bin/python; do \
		if "$$python" -P -c 'import jaxrl' 2>/dev/null; then exec "$$python" benchmarks/accelerator.py $(ARGS); fi; \
	done; echo "Install jaxrl for your hardware first, as docs/hardware.md says." >&2; exit 1

benchmark-scaling: $(VENV)/.dev $(JAX_VENV)/.core
	$(BIN)/python benchmarks/scaling.py "$(DATA)" $(PYTHONS) $(ARGS)

benchmark-episodes: $(VENV)/.dev
	$(BIN)/python benchmarks/episodes.py $(ARGS)

benchmark-overlap: $(VENV)/.dev
	$(BIN)/python benchmarks/overlap.py $(ARGS)

frontier: $(VENV)/.plots
	$(BIN)/python benchmarks/frontier.py $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("jaxrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --no-compile --editable .
	@touch $@

$(VENV)-jax/.core: pyproject.toml constraints.txt
	$(MAKE) $@ VENV=$(VENV)-jax PYTHON=$(NEWER_PYTHON)

# Few of the installed modules are ever imported. All are compiled only where Python may not keep their bytecode,
# since the tests start many processes.
$(VENV)/.dev: $(VENV)/.core tests/requirements.txt
	$(BIN)/python $(INSTALL) --no-compile --editable ".[torch,datasets,tensorboard,wandb,test,lint]" --requirement tests/requirements.txt
	-$(if $(PYTHONDONTWRITEBYTECODE),$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib)
	@touch $@

$(VENV)/.plots: $(VENV)/.dev
	$(BIN)/python $(INSTALL) matplotlib
	@touch $@

# vLLM needs an older transformers than jaxrl's tests. With Triton it would look for kernels that a CPU cannot run.
.venv-vllm/.ready: tests/vllm/requirements.txt constraints.txt
	$(PYTHON) -m venv --clear .venv-vllm
	.venv-vllm/bin/python $(INSTALL) --no-compile torch uv
	.venv-vllm/bin/python -m uv pip install --quiet --no-deps --requirement $<
	.venv-vllm/bin/python -m uv pip uninstall --quiet triton
	@touch $@

# torch comes from conda-forge, through micromamba, since the usual wheel brings gigabytes of CUDA.
# TRL lends its chat templates, and would ask for newer releases.
.venv-oldest/.ready: pyproject.toml tests/requirements.txt
	rm -rf .venv-oldest
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-oldest --channel conda-forge python=3.11 pip \
		"pytorch=$$(sed -nE 's/.*"torch>=([0-9.]+)".*/\1/p' pyproject.toml).0=cpu_generic*"
	$(OLDEST) -m pip install --quiet uv
	$(OLDEST) -m uv pip compile --quiet --resolution lowest-direct pyproject.toml $(OLDEST_EXTRAS) -o .venv-oldest/floors.txt
	grep -E '^(pytest|hypothesis)' constraints.txt | cat - tests/requirements.txt | grep -v ^trl= | \
		$(OLDEST) -m uv pip install --quiet -c .venv-oldest/floors.txt -r pyproject.toml $(OLDEST_EXTRAS) -r -
	$(OLDEST) -m uv pip install --quiet --no-deps --editable . $$(grep ^trl= tests/requirements.txt)
	@touch $@

.venv-trl/.ready: benchmarks/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python $(INSTALL) --requirement benchmarks/requirements.txt
	@touch $@

# The newest TRL and transformers, on the torch that jaxrl's own engine runs on.
.venv-trl-current/.ready: constraints.txt
	$(PYTHON) -m venv .venv-trl-current
	.venv-trl-current/bin/python -m pip install --quiet --upgrade trl transformers peft pillow psutil $$(grep '^torch==' constraints.txt)
	@touch $@

# Its `prod` and `tpu` extras would bring libtpu.
.venv-tunix/.ready: benchmarks/requirements-tunix.txt
	$(NEWER_PYTHON) -m venv .venv-tunix
	.venv-tunix/bin/python -m pip install --quiet --requirement $<
	@touch $@

.venv-tpu/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/python -m pip install --quiet --no-compile --editable ".[tpu]"
	@touch $@
