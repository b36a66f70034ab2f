# Every target sets up .venv first, so a fresh clone needs only Python 3.11-3.13 and make.
#   make train [CONFIG=llama124m] [ARGS="--config.training.max_iters=100"]
#   make test [ARGS="-k resume"]    make test-slow    make benchmark [ARGS="llama124m --profile"]
#   make test-near [MINUTES=12] [ARGS=--base=main]    the slow tests nearest to a change
#   make docs    builds the manual in build/site
# EXTRAS=wandb,plot installs more extras; PYTHON=/path/to/python chooses the interpreter of .venv.

export CONFIG = quickstart
ARGS =
EXTRAS =
MINUTES = 12
PYTHON =

BIN := .venv/bin
ACCELERATOR := $(shell sh tools/accelerator_extra.sh)
ifneq ($(ACCELERATOR),tpu)
# Where libtpu is installed only to compile, keep it from waiting for a cloud metadata server.
export TPU_SKIP_MDS_QUERY = 1
endif

# A marker file per set of extras records that it is installed: .venv/installed-cuda,dev.
comma := ,
space := $(subst ,, )
installed = .venv/installed-$(subst $(space),$(comma),$(or $(sort $(1) $(ACCELERATOR) $(EXTRAS)),base))

# Neighbouring tests share compiled programs, and `worksteal` keeps most of them in one worker.
# Without bytecode, every process that a test starts would compile our source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: train install lint test test-slow test-near benchmark docs

train: $(call installed)
	$(BIN)/python -m ultrajax.main --config="$$CONFIG" $(ARGS)

install: $(call installed)

lint: $(call installed,dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPY_NUM_WORKERS=2 $(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(call installed,dev)
	$(PYTEST) -m slow $(ARGS)

# The workers take one test at a time, so that the tests start in the selection's order.
test-near: $(call installed,dev)
	$(PYTEST) --dist load --maxschedchunk 1 -m slow -p tests.selection --minutes=$(MINUTES) $(ARGS)

benchmark: $(call installed)
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(call installed,docs)
	$(BIN)/mkdocs build

# The pinned JAX needs Python 3.12; on 3.11 pip takes the newest versions that fit.
# pip would compile the bytecode on one core. Like pip, pass over files that do not compile.
.venv/installed-%: setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --no-compile --editable ".$(if $(filter base,$*),,[$*])" \
		$$($(BIN)/python -c 'import sys; sys.version_info < (3, 12) or print("-c constraints.txt")')
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

$(BIN)/pip:
	test -x $(BIN)/python && exec $(BIN)/python -m ensurepip --default-pip; \
	python="$(or $(PYTHON),$$(sh tools/find_python.sh 3.12 3.13 3.11))" && "$$python" -m venv .venv
