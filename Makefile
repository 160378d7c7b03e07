VENV ?= .venv
BIN = $(VENV)/bin
PLAIN = $(VENV)/plain
RELEASED = $(VENV)/released
# The first Python that is new enough. The system's comes first: its headers are installed.
PYTHONS = /usr/bin/python3 python3 python3.14 python3.13 python3.12 python3.11
PYTHON ?= $(firstword $(foreach python,$(PYTHONS),$(shell $(python) -c \
	'import sys; sys.version_info >= (3, 11) and print(sys.executable)' 2>/dev/null)) python3)
SOURCES = $(shell find jail profiles -type f ! -name '*.pyc')

.PHONY: install dev venv demo test test-guest lint self-check bench bench-speed soak clean

# jail alone. After `make dev` there is nothing to add.
install: $(if $(wildcard $(VENV)/installed),$(VENV)/installed,$(VENV)/core)

# An editable jail, with every extra and all that the tests need.
dev: $(VENV)/installed

$(BIN)/pip:
	.ci/install-packages core
	@$(MAKE) --no-print-directory venv

# In a make of its own, so that PYTHON is chosen after the packages are installed.
venv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/core: setup.cfg $(SOURCES) | $(BIN)/pip
	.ci/install-packages core
	$(BIN)/pip install --quiet .
	rm -rf build
	touch $@

$(VENV)/installed: setup.cfg .ci/packages | $(BIN)/pip
	.ci/install-packages test
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# For example: make test PYTEST='--numprocesses=2 tests/promises'
test: dev
	$(BIN)/pytest -q $(PYTEST)

# For example: make test-guest GUEST='--guest debian13 --mode login -- -k memory'
test-guest: dev
	.ci/install-packages guest
	$(BIN)/python tests/guest/run.py $(GUEST)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The project's own checks, inside its own jail.
self-check: dev
	$(BIN)/jail run -p dev -- sh -ec '$(BIN)/pytest -q -m no_jail; $(BIN)/ruff check .; $(BIN)/mypy'

# Start-up is timed on a plain installation: an editable one slows even `python -c pass`.
$(PLAIN)/copied: setup.cfg $(SOURCES) | $(VENV)/installed
	$(BIN)/python -m venv --without-pip $(PLAIN)
	$(BIN)/pip --python $(PLAIN)/bin/python install --quiet .
	rm -rf build
	touch $@

$(PLAIN)/node_modules: | $(PLAIN)/copied
	npm install --prefix $(PLAIN) --ignore-scripts --no-audit --no-fund @openai/codex@0.177.3

# For example: make bench-speed SECTIONS='process named'
bench-speed: $(PLAIN)/copied $(PLAIN)/node_modules
	$(PLAIN)/bin/python benchmarks/speed.py $(SECTIONS)

# The last release, for the targets that are ratios to it.
$(RELEASED)/installed:
	$(PYTHON) -m venv $(RELEASED)
	$(RELEASED)/bin/pip install -q "git+file://$(CURDIR)@923fc56"
	touch $@

bench: dev bench-speed $(RELEASED)/installed
	$(BIN)/python benchmarks/idle.py
	$(PLAIN)/bin/python benchmarks/git.py $(RELEASED)/bin/python
	$(PLAIN)/bin/python benchmarks/scale.py launch_by_workspace
	$(BIN)/python benchmarks/images.py

soak: dev
	SOAK=1 $(BIN)/pytest -q --durations=8 tests/soak
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/covers.py

clean:
	rm -rf $(VENV) build dist .guest *.egg-info .*_cache
