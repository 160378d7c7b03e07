VENV ?= .venv
BIN = $(VENV)/bin
# The system's Python, whose headers the README installs.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)

.PHONY: install demo test test-guest lint self-check bench soak clean

install: $(VENV)/installed

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# For example: make test PYTEST='--numprocesses=2 tests/promises'
test: install
	$(BIN)/pytest -q $(PYTEST)

# For example: make test-guest GUEST='--guest debian13 --mode login -- -k memory'
test-guest: install
	$(BIN)/python tests/guest/run.py $(GUEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The project's own checks, inside its own jail.
self-check: install
	$(BIN)/jail run -p dev -- sh -ec '$(BIN)/pytest -q tests/unit; $(BIN)/ruff check .; $(BIN)/mypy'

bench: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/renames.py

soak: install
	SOAK=1 $(BIN)/pytest -q --durations=8 tests/soak tests/interface/test_days_of_work.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/covers.py

clean:
	rm -rf $(VENV) build dist .guest *.egg-info .*_cache
