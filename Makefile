# Each target sets up what it needs under build/. A C++20 compiler and Python are enough; nvcc adds the GPU engines.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The architectures of the wheel that `dist` builds.
DIST_GPUS ?= 80;90;100;120

VENV := $(abspath build/venv)
export PATH := $(VENV)/bin:$(PATH)
export OMP_WAIT_POLICY ?= passive
CCACHE := $(shell command -v ccache)
# With paths relative to the checkout, every checkout shares one cache.
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1
CONFIGURE := cmake --log-level=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) -DCMAKE_CUDA_COMPILER_LAUNCHER=$(CCACHE)
SOURCES = $(shell git ls-files '*.h' '*.cc' '*.cuh' '*.cu')

.PHONY: demo test sanitize bench dist docs lint format configure clean

demo: configure
	cmake --build build/dev -j $(JOBS) --target hybrid_block
	build/dev/examples/hybrid_block

test: configure $(VENV)/test.group
	cmake --build build/dev -j $(JOBS)
	ctest --test-dir build/dev --output-on-failure
	pytest

# The C++ tests on the CPU, under AddressSanitizer and UBSan, with no guard bands around the tensors.
sanitize: $(VENV)/build.group
	$(CONFIGURE) --preset sanitize
	cmake --build build/sanitize -j $(JOBS)
	VERGLAS_TEST_EXACT=1 ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure

bench: configure $(VENV)/test.group
	cmake --build build/dev -j $(JOBS) --target python_package
	PYTHONPATH=python python -m verglas bench $(ARGS)

# An sdist, and from it one wheel. Each architecture adds minutes.
dist: $(VENV)/dist.group
	python -m build -C 'cmake.define.VERGLAS_GPUS=$(DIST_GPUS)'

# The parts of the manual that are generated.
docs: configure $(VENV)/test.group
	cmake --build build/dev -j $(JOBS) --target python_package
	PYTHONPATH=python python -m verglas support > docs/support.md
	python -m benchmarks._chart README.md > docs/speed.svg

lint: configure $(VENV)/test.group $(VENV)/lint.group
	clang-format --dry-run --Werror $(SOURCES)
	ruff format --check
	ruff check
	cmake --build build/dev -j $(JOBS) --target python_package
	mypy
	printf '%s\n' $(filter %.cc %.cu,$(SOURCES)) | xargs -P $(JOBS) -n 1 .ci/tidy

format: $(VENV)/lint.group
	clang-format -i $(SOURCES)
	ruff format

configure: $(VENV)/build.group
	$(CONFIGURE) --preset dev -DVERGLAS_PYTHON=ON -DPython_EXECUTABLE=$(VENV)/bin/python

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

# A dependency group of pyproject.toml.
$(VENV)/%.group: pyproject.toml $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install --quiet --group $*
	touch $@

clean:
	rm -rf build python/verglas/_core.*
