# Every target first makes the virtual environment and builds what has changed.
# It is made with the Python of .python-version where that is installed. Any newer one will do.
PREFERRED := $(shell command -v python$(file <.python-version) || echo python3)
PYTHON ?= $(PREFERRED)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h')
export PATH := $(BIN):$(PATH)
# Tests and benchmarks start thousands of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-install lint format bench build servers proto clean

demo: build
	$(BIN)/stagewire run --nproc-per-node 2 --max-restarts 3 examples/train_gpt.py

# Many tests wait for other processes, so three at a time suit even two cores.
test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile

# Installs the sdist, the wheel and the last commit outside the checkout, and runs the main job.
test-install: build
	PYTHON=$(BIN)/python bash .ci/install

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: build
	$(PIP) 'stagewire[bench]'
	$(BIN)/python -m benchmarks

# docs/testing.md describes these three.
.PHONY: sanitize fuzz soak
sanitize: build
	tests/sanitize/run address $(or $(TESTS),tests/transport tests/gpu tests/fuzz/test_frames.py)
	tests/sanitize/run thread $(or $(TESTS),tests/transport)

fuzz: build
	tests/fuzz/run $(or $(SECONDS_EACH),60)

soak: build
	$(BIN)/python -u -m tests.soak --minutes $(or $(MINUTES),20) $(if $(SEED),--seed $(SEED))

# Needs a card, and a $(PYTHON) that has torch for CUDA, pytest and the build tools. Works offline.
.PHONY: test-gpu
test-gpu: PREFERRED := python3
test-gpu:
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --no-index --upgrade --target build/gpu .
	export PYTHONPATH=$(abspath build/gpu)$${PYTHONPATH:+:$$PYTHONPATH}; \
		$(PYTHON) -m pytest tests/gpu -k 'not stand_in'; tests=$$?; $(PYTHON) -m benchmarks.gpu && exit $$tests

build: $(VENV)/.built

# The real etcd and Kubernetes API server, without which their tests skip. Needs micromamba.
servers: $(VENV)/.tools
	test -d $(VENV)/servers || micromamba create --quiet --yes --prefix $(abspath $(VENV))/servers \
		--override-channels --channel conda-forge etcd kubernetes-server
	ln -sf ../servers/bin/etcd ../servers/bin/kube-apiserver $(BIN)

# The output is committed, so a build needs no protoc. It works with any protobuf from the
# generator's own version on, which is therefore the lowest that pyproject.toml accepts.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.76.0
	build/protoc/bin/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src \
		src/stagewire/elastic/rendezvous/embedded/wire.proto

$(VENV)/.tools: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'scikit-build-core>=1.1' 'nanobind>=3.1,<4' cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools CMakeLists.txt $(CXX_FILES)
	$(PIP) --no-build-isolation --editable '.[dev]' \
		--config-settings=build-dir=build/dev \
		--config-settings=cmake.define.STAGEWIRE_STRICT=ON
	touch $@

clean:
	rm -rf build dist $(VENV)
