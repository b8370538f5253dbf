PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard csrc/*.cpp csrc/*.h)
# A file's tests share their engines, so they stay together.
WITH_ENGINES := $(BIN)/pytest --numprocesses 2 --dist loadfile
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror

.PHONY: run test test-engines test-all lint format env clean

run: env
	$(BIN)/ascend-kv bench

test: env
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-engines: env
	$(WITH_ENGINES) -m 'engine and not slow'

test-all: env
	$(WITH_ENGINES) -m 'not npu'

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(CXX) -std=c++17 -fsyntax-only $(WARNINGS) $(filter %.cpp,$(NATIVE)) \
		$$($(BIN)/python -m pybind11 --includes | sed 's/-I/-isystem /g')

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

env: $(VENV)/installed

# torch goes in first, or the package's open range would fetch the newest CUDA build.
$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/installed: $(VENV)/torch pyproject.toml setup.py $(NATIVE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf build dist .venv* *.egg-info ascend_kv/memory/*.so
