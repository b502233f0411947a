PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
NEWEST := .venv-newest/bin
# Two threads a worker, so that the CPU kernels' threading is tested too. Waiting threads sleep, to share the cores.
THREADS := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE
PYTEST := -m pytest -n auto --dist worksteal --maxprocesses 8 -m "not slow" -q

.PHONY: demo test newest test-newest sweep lint format benchmark clean

demo: .venv/built
	$(BIN)/python -m fusedops $(ARGS)

test: .venv/built
	$(THREADS) $(BIN)/python $(PYTEST) $(ARGS)

newest:
	test -d $(NEWEST) || $(PYTHON) -m venv .venv-newest
	$(NEWEST)/pip install --quiet --upgrade -r requirements-newest.txt
	PATH="$(CURDIR)/$(NEWEST):$$PATH" $(NEWEST)/pip install --quiet --no-build-isolation --no-deps --editable .

test-newest: newest
	$(THREADS) $(NEWEST)/python $(PYTEST) $(ARGS)

sweep: newest
	$(NEWEST)/python -m sweep $(ARGS)

lint: .venv/built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

benchmark: .venv/built
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-newest build dist *.egg-info fusedops/*.so

.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/built: .venv/installed setup.py pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
