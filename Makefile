# Each target sets up what it needs, in .venv. Only Python 3.11+, make and a C compiler are assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := build/oldest
CORE := $(shell find cext -type f -not -name '*.md' -not -name '*.pyc') setup.py
C_SOURCES := $(shell find cext tests -name '*.[ch]')

.PHONY: run test test-oldest lint docs bench wheel clean
.PRECIOUS: $(VENV)/with-%

run: $(VENV)/built
	$(BIN)/shoal demo $(ARGS)

# Past releases are built first, so that the compiler does not starve the tests that keep time.
# Tests start many processes, each of which would compile what it imports if Python may not cache it.
test: $(VENV)/with-test
	$(BIN)/python -m tests.compat.releases
	$(BIN)/python -m compileall -q src runtime
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

# The same tests, of the wheel, on the oldest version of each package that pyproject.toml admits.
# The tests of the C alone are left out, and so is torch, on which Shoal does not depend.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m tests.compat.releases
	PYTHONDONTWRITEBYTECODE= $(OLDEST)/bin/pytest -n 4 --dist worksteal \
		-k 'not torch' --ignore tests/board/proofs --ignore tests/swarm/test_core.py $(ARGS)

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PATH="$(BIN):$$PATH" cython-lint $(shell find cext src -name '*.pyx' -o -name '*.px[di]')
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/lint-imports

docs: $(VENV)/built
	$(BIN)/python -m shoald.reference docs/configuration.md

bench: $(VENV)/with-bench
	$(BIN)/python -m bench $(ARGS)

# The wheel is built from a source archive, so it holds nothing that a release would lack. It is then
# tried where there is no compiler: in a new environment, of wheels alone, with nothing else on PATH.
wheel: $(VENV)/with-wheel
	rm -rf build/wheel dist
	$(BIN)/python -m build --quiet --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	$(PYTHON) -m venv build/wheel/trial
	PATH=/nonexistent build/wheel/trial/bin/pip install --quiet --only-binary :all: dist/*.whl
	PATH=/nonexistent build/wheel/trial/bin/shoal demo --for 3s

$(OLDEST)/installed: wheel
	$(PYTHON) -m venv --clear $(OLDEST)
	$(BIN)/python -c "import tomllib; \
		project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
		extras = project['optional-dependencies']; \
		used = [r for name in extras['test'][0][6:-1].split(',') for r in extras[name]]; \
		print(*(r.replace('>=', '==') for r in project['dependencies'] + used), sep='\n')" > $@.txt
	$(OLDEST)/bin/pip install --quiet --only-binary :all: --requirement $@.txt "$$(ls dist/*.whl)[test]"
	touch $@

clean:
	rm -rf $(VENV) dist build *.egg-info
	find src -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml $(CORE) | $(BIN)/python
	@echo "Building Shoal; the first time takes a minute or two."
	$(BIN)/pip install --quiet --editable .
	touch $@

# An extra's packages alone: asking pip for ".[extra]" would compile the core once more.
$(VENV)/with-%: pyproject.toml | $(VENV)/built
	$(BIN)/python -c "import sys, tomllib; \
		extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
		names = ['$*', *(e for r in extras['$*'] if r.startswith('shoal[') for e in r[6:-1].split(','))]; \
		print(*(r for name in names for r in extras[name] if not r.startswith('shoal[')), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@
