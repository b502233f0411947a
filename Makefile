PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: demo test lint format benchmark clean

demo: .venv/built
	$(BIN)/python -m fusedops $(ARGS)

# Two threads a worker, so that the CPU kernels' threading is tested too. Waiting threads sleep, to share the cores.
test: .venv/built
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --dist worksteal --maxprocesses 8 -m "not slow" -q $(ARGS)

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
	rm -rf .venv build dist *.egg-info fusedops/*.so

.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/built: .venv/installed setup.py pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
