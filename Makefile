PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
WITH_KERNELS := .venv/installed-kernels
PEERS := .venv-peers

.PHONY: install demo lint test test-slow bench gpu-check gpu-rehearsal

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/satlab train -m sweep=demo
	$(BIN)/satlab compare study=demo
	@echo
	@echo "So short a budget says little. For a longer one:"
	@echo "  $(BIN)/satlab train -m sweep=demo study=demo-long budget.steps=800"
	@echo "  $(BIN)/satlab compare study=demo-long"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

$(PEERS)/installed: benchmarks/speed/peers.txt
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@

bench: $(INSTALLED) $(PEERS)/installed
	$(BIN)/python -m benchmarks.speed.bench --peers $(PEERS)/bin/python $(ARGS)

# A CPU build of torch brings no Triton, which the rehearsal compiles with.
$(WITH_KERNELS): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[cuda]' triton
	touch $@

gpu-rehearsal: $(if $(findstring --quick,$(ARGS)),$(INSTALLED),$(WITH_KERNELS))
	$(BIN)/python -m benchmarks.rehearsal.run $(ARGS)

gpu-check: $(WITH_KERNELS)
	$(BIN)/python -m benchmarks.speed.gpu_check $(ARGS)
