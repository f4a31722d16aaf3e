PYTHON ?= python3
BIN := .venv/bin
# The folders as they install: fedloom/server and so on. protoc, mypy, import-linter and MkDocs read this.
TREE := build/tree
PROTOC = build/protoc/bin/python -m grpc_tools.protoc -I $(TREE) fedloom/proto/federation.proto
SITE := 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: run test test-all lint proto docs site serve-site chaos bench models tree

run: .venv/installed
	$(BIN)/fedloom run $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow' $(ARGS)

test-all: test build/lowest/installed
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

models: .venv/installed-dev
	$(BIN)/python scripts/fetch_models.py

chaos: .venv/installed-dev
	FEDLOOM_TESTS_CHAOS=long $(BIN)/pytest -v -s --timeout 1200 tests/test_chaos.py

# The oldest versions that pyproject.toml allows, for tests/test_lowest_versions.py. PyTorch and all
# else is borrowed from .venv, fedloom included, for which that folder's own .pth files must be read.
build/lowest/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv --clear build/lowest
	build/lowest/bin/pip install --quiet --no-compile $$($(BIN)/python scripts/lowest_versions.py)
	echo "import site; site.addsitedir('$$($(BIN)/python -c $(SITE))')" > $$(build/lowest/bin/python -c $(SITE))/borrowed.pth
	@touch $@

# Flower and pfl pin other versions of gRPC and protobuf, so they get an environment of their own.
# It borrows PyTorch from .venv, so that all contenders run the same build.
build/peers/installed: .venv/installed
	$(BIN)/python -m venv build/peers
	$(BIN)/python -c $(SITE) > $$(build/peers/bin/python -c $(SITE))/torch.pth
	build/peers/bin/pip install --quiet --no-warn-conflicts 'flwr[simulation]==1.42.*' 'pfl==0.6.*'
	@touch $@

bench: build/peers/installed
	$(BIN)/python benchmarks/compare.py --peers build/peers $(ARGS)
	$(BIN)/python benchmarks/small_clients.py $(ARGS)
	$(BIN)/python benchmarks/connections.py
	$(BIN)/python benchmarks/copies.py
	$(BIN)/python benchmarks/crowd.py
	$(BIN)/python benchmarks/history.py
	$(BIN)/python benchmarks/large_table.py
	$(BIN)/python benchmarks/natural_clients.py
	$(BIN)/python benchmarks/trees.py

lint: tree build/protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p fedloom
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy ../../docker ../../scripts
	PYTHONPATH=$(TREE) $(BIN)/lint-imports --no-cache
	rm -rf build/stubs && mkdir build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	@for stub in build/stubs/fedloom/proto/*; do \
		cmp $$stub proto/$${stub##*/} || { echo "The stubs are stale: run 'make proto'."; exit 1; }; \
	done

# The stubs need a protobuf and a grpcio at least as new as their generator, so this pin sets the
# floors in pyproject.toml. In .venv it would hold protobuf back, and the releases need a newer one.
build/protoc/installed: Makefile | $(BIN)/pip
	$(BIN)/python -m venv --clear build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.71.0
	@touch $@

proto: tree build/protoc/installed
	$(PROTOC) --python_out=$(TREE) --pyi_out=$(TREE) --grpc_python_out=$(TREE)

docs: .venv/installed
	$(BIN)/python scripts/write_settings.py

site: tree
	$(BIN)/mkdocs build --strict

serve-site: tree
	$(BIN)/mkdocs serve

tree: .venv/installed-dev
	@rm -rf $(TREE) && mkdir -p $(TREE)/fedloom && cd $(TREE)/fedloom && \
		for part in ../../../api/*.py ../../../api/py.typed; do ln -s $$part; done && \
		for part in cli client common lab proto server; do ln -s ../../../$$part; done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("fedloom needs Python 3.11 or newer: try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing fedloom and PyTorch into .venv. This takes a few minutes, once."
	$(BIN)/python scripts/install_torch.py
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
