PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# A file stays in one process, so that what its fixtures compile is compiled once.
PYTEST_FLAGS := --numprocesses auto --maxprocesses 4 --dist loadfile
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)
# The release that the dev extra pins.
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
# Each lower bound in pyproject.toml as a pin. PyTorch stays at the release above, since each other one takes gigabytes.
FLOORS = $(shell grep -oE '"[A-Za-z0-9_-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/"([^[>]+).*>=/\1==/; /^torch==/d')
# Between them, these use every dependency.
FLOOR_TESTS := api cluster component generate gpu_runtimes cuda_runtime nvrtc webgpu_runtime jax jax_ops memo onnx onnx_ops onnx_rounding html plan_files

.PHONY: system test test-slow test-floors suites speeds gpu-check bench lint demo check-install

# Where the packages cannot be installed, the tests that need them say so.
system:
	-.ci/setup

test: system $(READY)
	$(PYTEST)

test-slow: system $(READY)
	$(PYTEST) -m slow

# With the oldest release of each dependency that the package accepts. For example: make test-floors FLOOR_TESTS=jax.
test-floors: build/floors/.ready
	build/floors/bin/pytest $(PYTEST_FLAGS) $(wildcard $(FLOOR_TESTS:%=tests/*/test_%.py))

# The frameworks' own tests. A run that was stopped goes on where it was; one with a wrong answer stops here.
suites: $(READY)
	mkdir -p build/suites
	$(BIN)/python suites/opinfo.py build/suites/opinfo.json --samples 10
	$(BIN)/python suites/opinfo.py build/suites/opinfo_compiled.json --compiled --samples 1
	$(BIN)/python suites/opinfo.py build/suites/opinfo_symbolic.json --dynamic --samples 2
	$(BIN)/python suites/onnx_nodes.py --json build/suites/onnx.json
	$(BIN)/python suites/coverage_page.py docs/coverage.md $(patsubst %,build/suites/%.json,opinfo opinfo_compiled opinfo_symbolic onnx)

# Each OpInfo entry beside eager, on a machine that does nothing else. To time all anew: make speeds ARGS=--again.
speeds: $(READY)
	mkdir -p build/suites
	$(BIN)/python suites/speeds.py build/suites/speeds.json --page docs/coverage.md $(ARGS)

# For example: make gpu-check ARGS="agree --device webgpu". With no .venv it uses $(PYTHON) and build/bundle.
gpu-check:
	PYTHONPATH="src$(if $(wildcard $(BIN)/python),,:build/bundle)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) tools/gpu_check.py $(ARGS)

# Up to 25 minutes, on a machine that does nothing else. For example: make bench ARGS="MiniLM --tolerance 1e-2".
bench: $(READY)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python bench/peers.py $(or $(ARGS),--chart docs/speed.png)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/satura demo

# Installs as a user would, away from the checkout: the wheel alone, then the last commit with every extra.
# Each runs the README's example.
# Older releases of pip refuse a file URL that names no host.
check-install: $(READY)
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(BIN)/python -m build --outdir "$$work/dist"; \
	$(PYTHON) -m venv "$$work/wheel"; \
	$(PYTHON) -m venv "$$work/git"; \
	sed -n '/^```python/,/^```/p' README.md | grep -v '^```' > "$$work/example.py"; \
	cd "$$work"; \
	wheel/bin/pip install --quiet dist/*.whl; \
	wheel/bin/satura demo; \
	wheel/bin/pip install --quiet '$(TORCH)'; \
	wheel/bin/python example.py; \
	git/bin/pip install --quiet '$(TORCH)'; \
	git/bin/pip install --quiet 'satura[all] @ git+file://localhost$(CURDIR)'; \
	git/bin/python example.py

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

build/floors/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	printf '%s\n' $(FLOORS:%='%') > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt '$(TORCH)'
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable '.[dev]'
	touch $@
