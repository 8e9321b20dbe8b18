PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick contract planned gpu lint notebooks wheel

demo: $(VENV)/.installed
	$(BIN)/jaxdist train --workdir=run
	$(BIN)/jaxdist inspect run/model

test: lint
	$(BIN)/python -m compileall -q jaxdist tests
	$(BIN)/pytest -n 2 --dist loadscope -m "not contract and not planned"

# The docstrings' examples, and the main tests of each package.
quick: lint
	$(BIN)/pytest -n 2 --dist loadscope -m "not slow and not contract" jaxdist \
		tests/architecture_test.py tests/training/trainer_test.py tests/steps/views_test.py \
		tests/loop/fit_test.py tests/checkpoints/checkpoints_test.py tests/cluster/spec_test.py \
		tests/export/save_test.py tests/onnx/convert_test.py tests/inspection/commands_test.py \
		tests/tables tests/replicas tests/upstream

# The other tests compile without XLA's optimisations, to save time.
contract: $(VENV)/.installed
	XLA_FLAGS= $(BIN)/pytest -n 2 --dist loadscope -m contract

# Compiles for H100s. It needs no GPU.
planned: $(VENV)/.installed
	$(BIN)/pip freeze | grep -E '^jax(lib)?==' > $(VENV)/jax.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/jax.txt --editable '.[plan]'
	XLA_FLAGS= $(BIN)/pytest -n 2 -m planned tests/accelerators

gpu: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[cuda]'
	XLA_FLAGS= TEST_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -m gpu

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs copies, so that the notebooks stay free of outputs.
notebooks: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[notebooks]'
	mkdir -p build/notebooks && cp notebooks/*.ipynb build/notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace --timeout=600 build/notebooks/*.ipynb

# Builds the wheel, and uses it from a new environment outside the checkout.
wheel: $(VENV)/.installed
	rm -rf dist && $(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; \
	$(PYTHON) -m venv "$$dir/venv"; "$$dir/venv/bin/pip" install --quiet dist/*.whl; cd "$$dir"; \
	venv/bin/jaxdist train --workdir=run; venv/bin/jaxdist compare run/train_program.mlirbc run/model

# FLOORS=1 installs the oldest version of each requirement that pyproject.toml allows.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(FLOORS),$(BIN)/python .ci/floors.py,true) > $(VENV)/constraints.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt --editable '.[dev]'
	touch $@
