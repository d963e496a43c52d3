PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench chaos servers

demo: .venv-demo/installed
	.venv-demo/bin/python examples/compress_stdlib.py

test: .venv/installed
	.venv/bin/pytest -n 7 --dist loadgroup $(ARGS)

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
servers: .venv/installed
	.ci/install-servers
	.venv/bin/python $(PIP) mysqlclient

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) --editable '.[dev]'
	touch $@

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP) --editable .
	touch $@
