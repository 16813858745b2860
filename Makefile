# make train DATASET=prosqa [METHOD=...] [PRESET=...] [WORKDIR=...] [FLAGS=...]
# PYTHON detects the accelerator and installs uv. The environment gets the interpreter that
# .python-version names, unless PYTHON is given on the command line.
PYTHON ?= python3
# It runs outside the checkout, where pyenv does not require the version of .python-version.
SYSTEM_PYTHON := cd / && '$(abspath $(shell command -v $(PYTHON)))'
VENV ?= .venv
export TFDS_DATA_DIR ?= $(CURDIR)/data/prepared
# XLA maps its working memory anew for every update on a CPU. Huge pages make that cheap.
export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1

# The build of JAX: cpu, cuda12, cuda12-volta, cuda13 or tpu.
ifndef JAX
JAX := $(shell ($(SYSTEM_PYTHON) -I -) <coconut_jax/runtime/hardware.py)
endif
READY := $(VENV)/installed-$(JAX)
PYTEST := $(VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
DEVELOPMENT := $(VENV)/installed-dev
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Nothing is compiled. These dependencies of TFDS and lm-eval are pure Python, and have no wheel.
SOURCE_PACKAGES := promise rouge-score sqlitedict word2number coconut-jax
INSTALL := $(UV) pip install --quiet --python $(VENV) --constraints constraints.txt --compile-bytecode \
           --only-binary :all: $(addprefix --no-binary ,$(SOURCE_PACKAGES))
# PyTorch and the CUDA compiler each get a directory: their libraries would overwrite those of JAX.
PYTORCH := $(VENV)/extras/bench/installed
PEFT := $(VENV)/extras/peft/installed
COMPILER := $(if $(filter cuda%,$(JAX)),$(READY),$(VENV)/extras/estimate/installed)

# A flag for each variable on make's command line. The shell reads the value from the
# environment, so quotes, spaces and dollar signs in it stay text.
flag = $(if $(filter command line,$(origin $(2))),"--$(1)=$$COCONUT_$(2)")
$(foreach name,DATASET METHOD PRESET WORKDIR QUESTION METHODS DATASETS SEEDS,$(eval export COCONUT_$(name) = $$(value $(name))))
unexport DATASET METHOD PRESET WORKDIR QUESTION METHODS DATASETS SEEDS
ARGS = $(call flag,dataset,DATASET) $(call flag,method,METHOD) $(call flag,preset,PRESET) \
       $(call flag,workdir,WORKDIR) $(call flag,question,QUESTION) \
       $(call flag,methods,METHODS) $(call flag,datasets,DATASETS) $(call flag,seeds,SEEDS) $(FLAGS)

.PHONY: help train eval generate inspect data table analyze prompt import export share estimate bench reproduce
.PHONY: install install-bench install-estimate lock test test-slow test-release lint

help:
	@echo 'make train DATASET=prosqa [METHOD=...] [PRESET=...] [WORKDIR=...] [FLAGS=...]'
	@echo 'make eval WORKDIR=... [DATASET=...]'
	@echo 'make generate WORKDIR=... QUESTION="..."'
	@echo 'make inspect DATASET=...'
	@echo 'make data DATASET=...'
	@echo 'make table [METHODS=a,b] [DATASETS=a,b] [SEEDS=0,1,2] [PRESET=...] [WORKDIR=...]'
	@echo 'make analyze WORKDIR=a[,b]'
	@echo 'make prompt DATASET=multiarith METHOD=self_consistency'
	@echo 'make import WORKDIR=... FLAGS="--input=... --thoughts=6"'
	@echo 'make export WORKDIR=... FLAGS=--output=...'
	@echo 'make share WORKDIR=... FLAGS=--output=...'
	@echo 'make estimate DATASET=prosqa FLAGS=--device=h100'
	@echo 'make bench, make reproduce FLAGS=--suite=gpu'
	@echo 'make install, make test, make test-slow, make test-release, make lint, make lock'

train eval generate inspect data table analyze prompt import export share estimate bench: $(READY)
	@exec $(VENV)/bin/python -m coconut_jax $@ $(ARGS)

bench import: $(PYTORCH)
estimate: $(COMPILER)
# Neither needs a GPU. And import shares its process with PyTorch's CUDA libraries.
estimate import: export JAX_PLATFORMS = cpu

reproduce: $(PYTORCH) $(COMPILER)
	$(VENV)/bin/python experiments/reproduce.py $(FLAGS)

install: $(READY)

install-bench: $(PYTORCH) $(PEFT)

install-estimate: $(COMPILER)

test: $(DEVELOPMENT)
	$(PYTEST) -m 'not slow and not release' $(FLAGS)

test-slow: $(DEVELOPMENT)
	$(PYTEST) -m 'slow and not release' $(FLAGS)

test-release: $(DEVELOPMENT) $(PYTORCH) $(PEFT) $(COMPILER)
	$(PYTEST) -m release $(FLAGS)

lint: $(DEVELOPMENT)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

# Moves every library to its latest release. NVIDIA's libraries stay unlocked, because JAX and
# PyTorch require different versions of them. The CUDA plug-in gets the version of jaxlib.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version 3.12 --no-annotate \
		--custom-compile-command 'make lock' --extra dev --extra bench --extra peft setup.cfg -o constraints.new
	sed -E -e '/^(nvidia|cuda)-/d' -e '/^jaxlib==/{p;s/jaxlib/jax-cuda13-plugin/;}' \
		constraints.new >constraints.txt
	rm constraints.new

.uv/bin/uv:
	@$(SYSTEM_PYTHON) -m pip install --quiet --quiet --target '$(CURDIR)/.uv' uv >&2 || { \
		echo "$(PYTHON) could not install uv. Install it by https://docs.astral.sh/uv/, and run make again." >&2; \
		exit 1; }

$(VENV)/pyvenv.cfg: | $(UV)
	@$(UV) venv --quiet --seed $(if $(filter command line,$(origin PYTHON)),--python $(PYTHON)) $(VENV) >&2

$(READY): setup.cfg constraints.txt | $(VENV)/pyvenv.cfg $(UV)
	@test -n "$(JAX)"
	@$(VENV)/bin/python -c 'import sys; sys.version_info >= (3, 12) or \
		sys.exit("$(VENV) has a Python older than 3.12. Remove it, and run make without PYTHON.")'
	@echo "Installing coconut-jax in $(VENV), with JAX for $(JAX)." >&2
	@$(INSTALL) --editable '.[$(JAX),gcs,wandb]' >&2
	@touch $@

$(DEVELOPMENT): $(READY)
	@echo "Installing the development tools in $(VENV)." >&2
	@$(INSTALL) --editable '.[dev]' >&2
	@touch $@

$(VENV)/extras/%/installed: setup.cfg constraints.txt | $(READY)
	@echo "Installing the extra [$*] in $(@D)." >&2
	@rm -rf $(@D)
	@$(VENV)/bin/python -c "import configparser; c = configparser.ConfigParser(); c.read('setup.cfg'); \
		print(c['options.extras_require']['$*'])" | \
		$(INSTALL) $(if $(filter peft,$*),--no-deps) --target $(@D) --requirements - >&2
	@touch $@
