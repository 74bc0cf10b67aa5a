PYTHON ?= python3
MODEL ?=
ARGS ?=
DEVICE ?=

# A GPU has an environment of its own, since ONNX Runtime's two packages overwrite each other.
ON_GPU := $(filter cuda%,$(DEVICE))
VENV := $(if $(ON_GPU),.venv-gpu,.venv)
DEVICE_FLAG := $(if $(DEVICE),--device $(DEVICE))

# The installs compile no Python ahead, so each module must be stored at its first import.
unexport PYTHONDONTWRITEBYTECODE

# The pip that comes with Python 3.11 takes twice as long to install these environments.
NEW_VENV = $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install -q --no-compile -c constraints.txt -U pip

CUDA_PINS := -c constraints.txt -c deploy/cuda-constraints.txt

# An install compiles the kernels.
KERNELS := $(wildcard nodes/logitree_nodes/kernels/c/*.[ch])
PROJECT := pyproject.toml constraints.txt nodes/logitree_nodes/kernels/compiler.py $(KERNELS)

# Tests run one to a core, where numpy's spare threads would only spin.
test test-thorough test-triton test-native: export OPENBLAS_NUM_THREADS = 1

.PHONY: serve test lint test-reference test-triton test-install test-browser test-deploy test-gpu
.PHONY: test-thorough test-compiled test-interpreted test-native test-webgpu test-corpus
.PHONY: test-containers generated bench gpu-report soak fuzz clean

serve: $(VENV)/ready
	@$(VENV)/bin/logitree serve $(if $(MODEL),"$$MODEL") $(DEVICE_FLAG) $(ARGS)

test: .venv/cuda-kernels
	.venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-thorough: .venv/cuda-kernels
	.venv/bin/pytest -n 2 --dist worksteal -m "thorough and not triton and not gpu" $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/clang-format --dry-run --Werror $(KERNELS)

generated: .venv/ready
	.venv/bin/python -m tools.write_options
	.venv/bin/python -m tools.write_tables
	.venv/bin/python -m tools.write_proxy

test-reference: .venv-reference/ready
	.venv-reference/bin/pytest -m 'reference or clients' tests/reference tests/clients/test_rerankers.py $(ARGS)

test-interpreted: .venv-reference/ready
	.venv-reference/bin/pytest -m interpreted tests/reference $(ARGS)

test-corpus: .venv-reference/ready
	.venv-reference/bin/pytest -m corpus tests/corpus $(ARGS)

# Triton's environment has numpy 1.26, so the tests of the nodes' Python run there too.
test-triton: .venv/cuda-kernels .venv-triton/ready
	.venv/bin/pytest -m triton $(ARGS)
	.venv-triton/bin/pytest -n 2 --dist worksteal tests/nodes --ignore tests/nodes/kernels

test-install: .venv/ready
	.venv/bin/pytest -n 3 -m install $(ARGS)

test-native: .venv/ready
	.venv/bin/pytest -n 2 -m native tests/native $(ARGS)

test-compiled: .venv/cuda-kernels
	.venv/bin/pytest -n 2 -m compiled tests/gpu/test_compiled.py $(ARGS)

test-browser: .venv/ready
	.venv/bin/pytest -m browser tests/browser $(ARGS)

test-deploy: .venv/ready
	.venv/bin/pytest -n 2 -m deploy tests/deploy $(ARGS)

test-containers: .venv/ready .venv-triton/ready
	.venv/bin/pytest -rs -m containers tests/containers $(ARGS)

test-webgpu: .venv/ready
	.venv/bin/pytest -m webgpu tests/gpu $(ARGS)

test-gpu: .venv-gpu/ready
	.venv-gpu/bin/pytest -m gpu tests/gpu $(ARGS)

bench: $(VENV)/ready .venv-peers/ready $(if $(ON_GPU),,.venv-peers/llama)
	$(VENV)/bin/python -m benchmarks $(DEVICE_FLAG) $(ARGS)

gpu-report: .venv-gpu/ready .venv-peers/ready
	.venv-gpu/bin/python -m benchmarks.gpu $(DEVICE_FLAG) $(ARGS)

soak: .venv/ready
	.venv/bin/python -m benchmarks.soak $(ARGS)

fuzz: .venv-fuzz/ready
	.venv-fuzz/bin/python -m tests.fuzz.routes
	.venv-fuzz/bin/python -m tests.fuzz.parsers $(ARGS)

clean:
	rm -rf .venv .venv-*

.venv/ready: $(PROJECT)
	@echo "Installing into $(@D), which takes about a minute"
	$(NEW_VENV)
	$(@D)/bin/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	@touch $@

# It takes 1 GB, which a server on a CPU is spared.
.venv/cuda-kernels: .venv/ready deploy/cuda-constraints.txt
	$(@D)/bin/pip install -q --no-compile $(CUDA_PINS) -e '.[cuda-kernels]'
	@touch $@

.venv-gpu/ready: $(PROJECT) deploy/cuda-constraints.txt
	$(NEW_VENV)
	$(@D)/bin/pip install -q --no-compile $(CUDA_PINS) -e '.[dev,gpu]'
	$(@D)/bin/pip install -q --no-compile $(CUDA_PINS) --force-reinstall --no-deps onnxruntime-gpu
	@touch $@

.venv-fuzz/ready: $(PROJECT)
	$(NEW_VENV)
	$(@D)/bin/pip install -q --no-compile -c constraints.txt -e '.[test,fuzz]'
	@touch $@

.venv-reference/ready: $(PROJECT)
	$(NEW_VENV)
	$(@D)/bin/pip install -q --no-compile -c constraints.txt -e '.[clients,corpus,test,reference]'
	@touch $@

# Only the server's binaries are wanted of nvidia-pytriton, so it comes without its dependencies.
.venv-triton/ready: $(PROJECT)
	$(NEW_VENV)
	sed 's/^numpy==.*/numpy==1.26.4/' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install -q --no-compile -c $(@D)/constraints.txt -e '.[test]'
	$(@D)/bin/pip install -q --no-compile -c $(@D)/constraints.txt --no-deps nvidia-pytriton
	@touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(NEW_VENV)
	$(@D)/bin/pip install -q -r $<
	@touch $@

# llama.cpp is compiled here, and never taken from pip's cache, so that it suits this processor.
# That takes minutes, so a change to the other requirements does not repeat it.
.venv-peers/llama: | .venv-peers/ready
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(@D)/bin/pip install -q --no-cache-dir \
		--no-binary llama-cpp-python llama-cpp-python==0.3.38
	@touch $@
