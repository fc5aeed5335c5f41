PYTHON ?= python3
BIN := .venv/bin

.PHONY: blocking cluster-demo demo docs test torture lint stubs

demo: .venv/server
	$(BIN)/veildex demo

cluster-demo: .venv/cluster
	$(BIN)/veildex cluster demo

test: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal -o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true

# The long form of the reliability tests. `make torture PART=kills SCALE=0.1` runs a tenth of one part.
SCALE ?= 1
TORTURE = $(if $(PART),$(call part,$(PART)),tests/reliability $(call part,faults))
part = tests/$(if $(filter faults,$1),cluster,reliability)/test_$1.py
torture: .venv/torture
	VEILDEX_TORTURE=$(SCALE) $(BIN)/pytest -q -s $(TORTURE)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/server
	$(BIN)/python -m veildex_tools.cli.reference > docs/commands.md

blocking: .venv/dev
	$(BIN)/python scripts/generate_blocking.py

# Stubs need a runtime at least as new as their generator, so an old generator has a venv of its own.
stubs: .tools/protoc
	.tools/protoc/bin/python -m grpc_tools.protoc -Iprotos --python_out=client --pyi_out=client protos/veildex/v1/*.proto

.tools/protoc:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet grpcio-tools==1.71.0

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/server .venv/cluster .venv/dev .venv/torture: .venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
