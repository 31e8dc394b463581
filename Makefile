VENV ?= .venv
# PYTHON and EXTRAS need to be given only once: the environment keeps them until they change.
ASKED_PYTHON := $(PYTHON)
# Not yet 3.15, for which ONNX Runtime, orjson and SimSIMD have no wheels.
PYTHON ?= python$(shell cat .python-version)
KEPT_EXTRAS := $(shell cat $(VENV)/.extras 2>/dev/null)
DEFAULT_EXTRAS := cpu,train,heic,test
EXTRAS ?= $(or $(KEPT_EXTRAS),$(DEFAULT_EXTRAS))
BIN := $(VENV)/bin
PINS := requirements/constraints.txt
INSTALLED := $(VENV)/.installed

.PHONY: install serve test lint check-install check-image pins

# Prints which Python this is, or nothing if it is missing or too old.
identity = $(shell $(1) -c 'import sys; assert sys.version_info >= (3, 14); \
    print(sys.version, sys.base_prefix)' 2>/dev/null)
VENV_PYTHON := $(call identity,$(BIN)/python)
WANTED_PYTHON := $(if $(ASKED_PYTHON),$(call identity,$(PYTHON)),$(VENV_PYTHON))
ifneq ($(or $(VENV_PYTHON),none),$(WANTED_PYTHON))
NEW_VENV := yes
.PHONY: $(INSTALLED)
else ifneq ($(EXTRAS),$(KEPT_EXTRAS))
.PHONY: $(INSTALLED)
endif

install: $(INSTALLED)

# Compiling all of torch is slow, so only what is imported gets compiled. Where bytecode is never
# kept, every start would compile it again, and take three times as long.
unexport PYTHONDONTWRITEBYTECODE
IMPORTS := elmserve.cli, elmserve.client, elmserve_service.process.worker, onnxruntime
ifneq ($(findstring train,$(EXTRAS)),)
IMPORTS += , matplotlib.figure, onnxscript, timm, torch.onnx
endif

# The two ONNX Runtime wheels share their files, so a change from one to the other removes both.
OTHER_RUNTIME := $(if $(findstring gpu,$(EXTRAS)),onnxruntime,onnxruntime-gpu)

$(INSTALLED): pyproject.toml $(PINS)
ifdef NEW_VENV
	$(if $(call identity,$(PYTHON)),,$(error $(PYTHON) is not Python 3.14 or later: \
	    name one that is, as in 'make serve PYTHON=/opt/python/bin/python3'))
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
endif
	@test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip
	@rm -f $@ && echo '$(EXTRAS)' > $(VENV)/.extras
	@! $(BIN)/pip show --quiet $(OTHER_RUNTIME) 2>/dev/null \
	    || $(BIN)/pip uninstall --yes onnxruntime onnxruntime-gpu
	$(BIN)/pip install --no-compile --constraint $(PINS) --editable '.[$(EXTRAS)]'
	ORT_DISABLE_TELEMETRY=1 $(BIN)/python -c 'import $(IMPORTS)'
	touch $@

# make serve ARGS="my-bundle --port 9000"
serve: install
	$(BIN)/elmserve serve $(ARGS)

# make test ARGS="-k undo". A file's tests share its servers, so they stay on one worker.
test: install
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports

# Installs the wheel and the git URL, each in an environment of its own, and runs them.
check-install: install
	$(BIN)/pytest tests/product/check_install.py $(ARGS)

# Builds the CPU image and checks that it serves and learns. It is too slow for CI.
check-image:
	deploy/check-image.sh

# Moves every pin to the newest release that pyproject.toml allows.
pins: install
	$(BIN)/python requirements/pin.py > $(PINS).new
	mv $(PINS).new $(PINS)
