PYTHON ?= python3
PIP = -m pip install --quiet --no-compile --constraint constraints.txt
INSTALL = .venv/bin/uv pip install --quiet --python .venv --constraints constraints.txt

# The tests start thousands of processes, which would each compile every module that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-floors test-3.14 test-package lint bench chaos servers pythons programs

demo: .venv-demo/installed
	.venv-demo/bin/python examples/compress_stdlib.py

test: .venv/installed
	.venv/bin/pytest -n 5 --dist loadgroup $(ARGS)

# The core, the command line, the service and Celery, and a flow on each store that starts quickly.
FLOORS_TESTS = --stores sqlite tests/core tests/server tests/on_celery
test-floors: .venv-floors/installed
	.venv-floors/bin/pytest -n 4 --dist loadgroup $(or $(ARGS),$(FLOORS_TESTS))
	$(if $(ARGS),,.venv-floors/bin/pytest --stores postgres,mysql,redis tests/package -k store)

# The core, and what Python 3.14 changes: annotations, asyncio and how a process is started.
PYTEST_314 = .servers/python314/bin/pytest
TESTS_314 = --stores sqlite tests/core tests/package tests/real_code/test_annotations.py \
	tests/real_code/test_callables.py tests/real_code/test_isolation.py
test-3.14:
ifeq ($(wildcard $(PYTEST_314)),)
	@echo 'Python 3.14 is not installed; `make servers` installs it'; [ -z "$$CI" ]
else
	$(PYTEST_314) -n 4 --dist loadgroup $(or $(ARGS),$(TESTS_314))
endif

test-package: .venv/installed
	.ci/check-package

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

SUITES ?= sqlite coordination
bench: .venv/installed
	.venv/bin/python -m benchmarks $(SUITES)

chaos: .venv/installed
	.venv/bin/python -m tests.chaos $(ARGS)

# mysqlclient is here because it must be compiled, against headers that this installs.
servers: pythons programs
	$(INSTALL) mysqlclient

pythons: .venv/installed
	.ci/install-python314
	.ci/install-django

programs:
	.ci/install-servers

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) uv
	$(INSTALL) --editable '.[dev]'
	touch $@

# uv keeps each version in its output file that fits, so the rest stay as constraints.txt has them.
.venv-floors/installed: .venv/installed .ci/floors
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python $(@D)
	.venv/bin/python .ci/floors >$(@D)/floors.txt
	cp constraints.txt $(@D)/versions.txt
	.venv/bin/uv pip compile --quiet --python $(@D) --constraints $(@D)/floors.txt \
		--output-file $(@D)/versions.txt --extra dev pyproject.toml
	.venv/bin/uv pip install --quiet --python $(@D) --constraints $(@D)/versions.txt \
		--build-constraints $(@D)/floors.txt --editable '.[dev]'
	touch $@

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP) --editable .
	touch $@
