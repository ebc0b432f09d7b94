PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
IMAGE_DIR ?= build/image
PACKAGES := actors bench cluster engine kvstore pml policies utils
CLUSTER_TESTS := tests/actors tests/cluster tests/deploy \
	$(addprefix tests/policies/test_,live_replay.py served.py simulate.py)
# Tiny models gain nothing from a second thread, so two files run at a time.
IN_PAIRS := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve demo test test-slow test-gpu test-image lint format constraints install

serve: install
	$(BIN)/affix serve $(ARGS)

demo: install
	$(BIN)/affix demo $(ARGS)

test: install
	$(IN_PAIRS) -m "not slow" $(ARGS)

# Whole clusters need the machine to themselves.
test-slow: install
	$(IN_PAIRS) -m slow $(addprefix --ignore=,$(CLUSTER_TESTS)) $(ARGS)
	$(BIN)/pytest -m slow $(CLUSTER_TESTS) $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

# docs/deployment.md says what it needs. TORCH_WHEEL=FILE saves fetching torch.
test-image: install
	.ci/build-image $(IMAGE_DIR)
	TEST_IMAGE=$(IMAGE_DIR) $(BIN)/pytest $(addprefix tests/deploy/test_,image.py pods.py hosts.py) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(VENV)/src $(BIN)/mypy --strict -p affix

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(VENV)/installed

# The links show mypy and editors the top-level folders as the one package that they install as.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Affix needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	mkdir -p $(VENV)/src/affix
	for package in $(PACKAGES); do ln -sfn ../../../$$package $(VENV)/src/affix/$$package; done
	touch $@

# Records the installed versions. Triton is left out, because CUDA builds of torch pin their own.
constraints:
	{ echo '# The tested versions. `make constraints` rewrites this file.'; \
	  $(BIN)/pip freeze --exclude-editable | grep -viE '^(triton|nvidia-|cuda-)' | sed 's/+.*//'; \
	} > constraints.txt
