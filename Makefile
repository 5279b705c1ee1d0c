# Each target sets up what it needs under build/. A C++20 compiler and Python are enough; nvcc adds the GPU engines.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The wheel that `dist` builds. One for Python 3.12 also serves every later one.
DIST_GPUS ?= 80;90;100;120
DIST_PYTHON ?= 3.12

VENV := $(abspath build/venv)
SERVERS := $(abspath build/servers)
export PATH := $(VENV)/bin:$(PATH)
export OMP_WAIT_POLICY ?= passive
CCACHE := $(shell command -v ccache)
# With paths relative to the checkout, every checkout shares one cache.
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1
CONFIGURE := cmake --log-level=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) -DCMAKE_CUDA_COMPILER_LAUNCHER=$(CCACHE)
SOURCES = $(shell git ls-files '*.h' '*.cc' '*.cuh' '*.cu')
# clang cannot compile CUTLASS's kernels for Blackwell.
UNTIDIED = src/engines/blackwell/cutlass/% tests/blackwell/%
TIDIED = $(patsubst %,build/tidy/%.ok,$(filter-out $(UNTIDIED),$(filter %.cc %.cu,$(SOURCES))))

.PHONY: demo test test-servers sanitize bench dist docs style lint format configure clean

demo: $(VENV)/build.group
	$(CONFIGURE) --preset demo
	cmake --build build/demo -j $(JOBS) --target hybrid_block
	build/demo/examples/hybrid_block

test: configure $(VENV)/test.group
	cmake --build build/dev -j $(JOBS)
	OMP_NUM_THREADS=2 ctest --test-dir build/dev -j $(JOBS) --output-on-failure
	OMP_NUM_THREADS=2 pytest --numprocesses=$(JOBS) --maxprocesses=8 --dist=worksteal

# The plug-ins in vLLM and SGLang themselves, on the CPU. Each server patches libraries, so it has a process of its own.
test-servers: configure $(SERVERS)/installed
	cmake --build build/dev -j $(JOBS) --target python_package
	OMP_NUM_THREADS=1 $(SERVERS)/bin/python -m pytest tests/servers/test_vllm.py
	OMP_NUM_THREADS=1 $(SERVERS)/bin/python -m pytest tests/servers/test_sglang.py

# The C++ tests on the CPU, under AddressSanitizer and UBSan, with no guard bands around the tensors.
sanitize: $(VENV)/build.group
	$(CONFIGURE) --preset sanitize
	cmake --build build/sanitize -j $(JOBS)
	ASAN_OPTIONS=quarantine_size_mb=16 VERGLAS_TEST_EXACT=1 ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure

bench: configure $(VENV)/test.group
	cmake --build build/dev -j $(JOBS) --target python_package
	PYTHONPATH=python python -m verglas bench $(ARGS)

# An sdist, and from it a manylinux wheel, which is then installed and checked. It needs micromamba.
dist: $(VENV)/dist.group
	scripts/dist $(DIST_PYTHON) '$(DIST_GPUS)'

# The parts of the manual that are generated, and then the site, in build/site.
docs: configure $(VENV)/test.group $(VENV)/docs.group
	cmake --build build/dev -j $(JOBS) --target python_package
	PYTHONPATH=python python -m verglas support > docs/support.md
	python -m benchmarks._chart README.md > docs/speed.svg
	mkdocs build

# The checks that take seconds, and need no build.
style: $(VENV)/lint.group
	clang-format --dry-run --Werror $(SOURCES)
	ruff format --check
	ruff check

lint: style configure $(VENV)/test.group
	cmake --build build/dev -j $(JOBS) --target python_package
	mypy
	$(MAKE) --no-print-directory --keep-going -j $(JOBS) $(TIDIED)

# clang-tidy takes a file again only when it, a header that it includes, or the checks have changed.
build/tidy/%.ok: % .clang-tidy .ci/tidy $(VENV)/lint.group
	@mkdir -p $(@D)
	@c++ -x c++ -std=c++20 -MM -MP -MT $@ -MF $@.d -Iinclude -Isrc -Itests $<
	.ci/tidy $<
	@touch $@

-include $(TIDIED:=.d)

format: $(VENV)/lint.group
	clang-format -i $(SOURCES)
	ruff format

configure: $(VENV)/build.group $(VENV)/cutlass.group
	$(CONFIGURE) --preset dev -DVERGLAS_PYTHON=ON -DPython_EXECUTABLE=$(VENV)/bin/python

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

# A dependency group of pyproject.toml.
$(VENV)/%.group: pyproject.toml $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install --quiet $(PIP_FLAGS) --group $*
	touch $@

# Only its headers are used.
$(VENV)/cutlass.group: PIP_FLAGS = --no-deps

# This environment also sees the other one's packages, so PyTorch is not installed twice.
$(SERVERS)/installed: $(VENV)/test.group
	$(VENV)/bin/python -m venv --without-pip $(SERVERS)
	echo $(VENV)/lib/python*/site-packages > $$(echo $(SERVERS)/lib/python*/site-packages)/tests.pth
	$(SERVERS)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --group server-imports
	$(SERVERS)/bin/python -m pip install --quiet --no-compile --no-deps --group servers
	touch $@

clean:
	rm -rf build python/verglas/_core.*
