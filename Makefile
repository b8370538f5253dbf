PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RUN_VENV := .venv-run
TORCH := torch==2.13.0
NATIVE := $(wildcard csrc/*.cpp csrc/*.h)
# A file's tests share their engines, so they stay together.
WITH_ENGINES := $(BIN)/pytest --numprocesses 2 --dist loadfile
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror

.PHONY: run test test-engines test-all lint format env clean

run: $(RUN_VENV)/installed
	$(RUN_VENV)/bin/ascend-kv bench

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
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/installed: $(VENV)/torch pyproject.toml setup.py $(NATIVE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# It borrows PYTHON's packages, since an Ascend host's torch matches its CANN. --system-site-packages would
# miss them where PYTHON is itself in a virtual environment.
$(RUN_VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(RUN_VENV)
	@$(PYTHON) -c 'import site, sys; print("import site;", *(f"site.addsitedir({each!a});" \
		for each in sys.path if each.endswith("-packages")))' \
		> "$$($(RUN_VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	@$(RUN_VENV)/bin/pip list --format=freeze 2>/dev/null | grep '^torch==' > $(RUN_VENV)/torch.txt || { \
		echo "$(PYTHON) has no torch, so $(TORCH) is downloaded: on x86-64, PyPI's is a CUDA build of 3 GB."; \
		echo "For a small CPU build instead, press Ctrl-C and see docs/install.md."; \
		echo $(TORCH) > $(RUN_VENV)/torch.txt; }
	$(RUN_VENV)/bin/pip install --quiet --constraint $(RUN_VENV)/torch.txt --editable .
	touch $@

clean:
	rm -rf build dist .venv* *.egg-info ascend_kv/memory/*.so
