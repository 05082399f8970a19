STUDY ?= ablations.yaml
PYTHON_VERSION := $(shell cat .python-version)
UV_VERSION := 0.14.1
FETCHED_UV := .uv/bin/uv
# Run it, since a pyenv shim of that name may be on PATH and still fail.
ifndef UV
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo $(FETCHED_UV))
endif
# Without bytecode, each of Ray's processes would compile what it imports, and could time out.
INSTALL = $(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt

.PHONY: sweep test lint install

sweep: .venv/installed
	.venv/bin/python -m platform.sweep $(STUDY)

test: .venv/installed-dev
	.venv/bin/python -m pytest -q -n 2 --dist loadgroup

lint: .venv/installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

install: .venv/installed

# An environment of the right Python is kept, with whatever else the user has installed in it.
.venv/installed: pyproject.toml constraints.txt .python-version | $(filter $(FETCHED_UV),$(UV))
	@.venv/bin/python --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || { \
	    $(UV) python find --system $(PYTHON_VERSION) >/dev/null 2>&1 || \
	    $(UV) python install --no-bin $(PYTHON_VERSION) >/dev/null 2>&1 || { \
	        echo "Python $(PYTHON_VERSION) was not found and could not be downloaded: install it from python.org or with 'pyenv install $(PYTHON_VERSION)'." >&2; \
	        exit 1; }; \
	    $(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv; }
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: .venv/installed | $(filter $(FETCHED_UV),$(UV))
	$(INSTALL) -e ".[dev]"
	touch $@

# From /, because in this directory pyenv's python3 obeys .python-version and may fail.
$(FETCHED_UV):
	@echo "Fetching uv $(UV_VERSION) into .uv"
	@directory="$$PWD/.uv" && cd / && { \
	    python3 -m pip install --quiet --upgrade --target "$$directory" uv==$(UV_VERSION) || \
	    curl -LsSf https://astral.sh/uv/$(UV_VERSION)/install.sh | UV_UNMANAGED_INSTALL="$$directory/bin" sh; }
	@test -x $@ || { echo "uv could not be fetched: install it as https://docs.astral.sh/uv describes." >&2; exit 1; }
