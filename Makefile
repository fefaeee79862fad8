PYTHON ?= python3
BIN := .venv/bin

export EPLB_ENGINES ?= $(CURDIR)/.engines
# The engines reach only loopback, and their usage reports and address look-ups are off.
ISOLATED := PYTHONPATH=tests $(BIN)/python tests/engines/isolated.py
VLLM := $(EPLB_ENGINES)/vllm/ready
SGLANG := $(EPLB_ENGINES)/sglang/ready

.PHONY: run run-vllm test test-engines test-granite test-all bench-engines lint

run: .venv/.run
	$(BIN)/eplb run $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q -n 2 $(ARGS)

run-vllm: .venv/.dev $(VLLM)
	$(ISOLATED) $(BIN)/python -m engines.show_vllm

test-engines: .venv/.dev $(VLLM) $(SGLANG)
	$(ISOLATED) $(BIN)/pytest -q tests/engines -m 'servers and not model' $(ARGS)

test-granite: .venv/.dev $(VLLM)
	$(BIN)/hf download --quiet ibm-granite/granite-3.1-1b-a400m-instruct --include '*.json' --include '*.safetensors'
	$(ISOLATED) $(BIN)/pytest -q tests/engines -m 'servers and model' $(ARGS)

bench-engines: .venv/.dev $(VLLM) $(SGLANG)
	$(ISOLATED) $(BIN)/python benchmarks/inside_engines.py $(ARGS)

# Also the tests that download a model or engines' wheels, start Ray, need root or are slow.
test-all: .venv/.dev
	$(BIN)/pip install -q -c constraints.txt -e '.[ray,transferqueue]'
	$(BIN)/pytest -q -m 'not servers' $(ARGS)

# mypy does not follow setuptools' package-dir, so it checks links that have the installed shape.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/eplb
	ln -s "$(CURDIR)"/eplb/* "$(CURDIR)/scheduler" "$(CURDIR)/worker" build/typed/eplb/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p eplb

$(EPLB_ENGINES)/%/ready: tests/engines/set_up.py
	$(PYTHON) tests/engines/set_up.py $* $(@D)
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/.run
