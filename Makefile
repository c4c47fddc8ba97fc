# Short cuts over CMake. `demo` and the checks first install whatever is missing.

JOBS ?= $(shell nproc)
MODEL ?= openai-community/gpt2
READERS ?= graph safetensors plan tokenizer folder lines server
FILE_READERS = $(filter-out server,$(READERS))
SECONDS_EACH ?= 600
# After so long, a suite counts as hung.
SUITE_SECONDS ?= $(if $(FULL),7200,1500)

# CMake reads this only for a new build folder, so one made by hand keeps its generator.
CMAKE = $(if $(shell command -v ninja),CMAKE_GENERATOR=Ninja) cmake
# Idle BLAS threads are to sleep, and not spin beside the other tests.
CTEST = OPENBLAS_THREAD_TIMEOUT=4 ctest --output-on-failure --no-tests=error --parallel $(JOBS) \
  --timeout $(SUITE_SECONDS)
# With the compiler named as CMake names it, ccache serves pip what build/ has compiled.
PIP = CXX=$${CXX:-c++} build/python/bin/pip -q --disable-pip-version-check
IN_PLACE = --no-build-isolation --no-deps -Cbuild-dir=build-python
# Gives another build folder the kernels that build/ has compiled, and any NVRTC that was fetched.
BORROW = mkdir -p build/tests/cache && rm -rf $(1)/tests/cache && ln -s ../../build/tests/cache $(1)/tests && \
  if [ -d build/nvrtc ]; then ln -sfn ../build/nvrtc $(1)/nvrtc; fi

.PHONY: tinyfuse demo test sanitize threads shipping python wheel architectures spills browser lint \
  check-all fuzz bench examples setup configure clean
.NOTPARALLEL:

tinyfuse: configure
	cmake --build build --parallel $(JOBS) --target tinyfuse

demo: setup tinyfuse
	build/tinyfuse generate $(MODEL) "A compiler is a program that" --temperature 0.8 --top-k 40 --seed 1

test: setup configure
	cmake --build build --parallel $(JOBS)
	$(CTEST) --test-dir build

# The host code under AddressSanitizer and UBSan. Filing a long stack for each of the compiler's many
# small allocations would take most of the time. The kernels' suite is mostly generated code, which is not
# instrumented, so it runs only with FULL=1. A suite that hangs here is run once more, and its log
# is kept, so that .ci/run can name it.
sanitize: SUITE_SECONDS = $(if $(FULL),7200,600)
sanitize: setup
	$(CMAKE) -S . -B build-sanitize -DTINYFUSE_SANITIZE=address,undefined
	$(call BORROW,build-sanitize)
	cmake --build build-sanitize --parallel $(JOBS)
	ASAN_OPTIONS=malloc_context_size=2:$$ASAN_OPTIONS $(CTEST) --test-dir build-sanitize \
	  --repeat after-timeout:2 --output-log $(CURDIR)/build/sanitize.log \
	  $(if $(FULL),,-E '^kernels_simulator')

# The library on several threads, under ThreadSanitizer.
threads: setup
	$(CMAKE) -S . -B build-threads -DTINYFUSE_SANITIZE=thread
	$(call BORROW,build-threads)
	cmake --build build-threads --parallel $(JOBS) --target library_tests
	TSAN_OPTIONS="suppressions=$(CURDIR)/tests/engine/library/suppressions.txt $$TSAN_OPTIONS" \
	  $(CTEST) --test-dir build-threads -R '^library_simulator'

# An installed copy of the library, and exported projects, each built outside the checkout.
shipping: setup configure
	scripts/setup.sh --nvcc
	cmake --build build --parallel $(JOBS) --target tinyfuse tinyfuse_library tinyfuse_simulator
	PATH="$$PATH:$(CURDIR)/build/cuda/bin" python3 tests/shipping/shipping_test.py

# The Python package, installed in place into an environment of its own.
python: setup configure
	scripts/setup.sh --python
	cmake --build build --parallel $(JOBS) --target tinyfuse_simulator tinyfuse_tokens tinyfuse tinyfuse_logits
	$(PIP) install $(IN_PLACE) -e .
	OMP_NUM_THREADS=1 build/python/bin/pytest -q -n $(JOBS)

# A wheel that needs no system package, in build/wheels, and a test of it outside the checkout.
wheel: setup
	scripts/setup.sh --python
	rm -rf build/wheels
	$(PIP) wheel $(IN_PLACE) -w build/wheels/linked .
	PATH="$(CURDIR)/build/python/bin:$$PATH" auditwheel repair -w build/wheels build/wheels/linked/*.whl
	python3 tests/shipping/package_test.py build/wheels/*.whl

# Each pair of a model, a type and a GPU architecture, and GPT-2 with an NVRTC 12.
architectures: setup tinyfuse
	scripts/setup.sh --nvrtc-12
	scripts/architectures.sh

# That no kernel of a shipped model keeps registers in memory in its main loop.
spills: setup tinyfuse
	scripts/setup.sh --nvdisasm
	python3 tests/spills/spills_test.py
	python3 scripts/spills.py

# The page of `explain --html`, in Chromium.
browser: setup tinyfuse
	scripts/setup.sh --browser
	build/browser/bin/python tests/browser/page_test.py

lint:
	scripts/setup.sh --linters
	$(CMAKE) -S . -B build
	JOBS=$(JOBS) scripts/lint.sh

# What CI checks, with the full matrices, and that each source compiles by itself.
check-all:
	FULL=1 TINYFUSE_OPINFO=all .ci/run
	$(CMAKE) -S . -B build-files -DTINYFUSE_UNITY=OFF
	cmake --build build-files --parallel $(JOBS)

# libFuzzer on each reader of files, under AddressSanitizer and UBSan. It needs Clang.
# The server has a fuzzer of its own, in Python.
fuzz: setup
ifneq ($(FILE_READERS),)
	scripts/setup.sh --fuzzer
	CXX=clang++ $(CMAKE) -S . -B build-fuzz -DTINYFUSE_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build-fuzz --parallel $(JOBS) --target $(FILE_READERS:%=%_fuzzer)
	cd build-fuzz && for reader in $(FILE_READERS); do mkdir -p corpus/$$reader && \
	  ASAN_OPTIONS=malloc_context_size=2:$$ASAN_OPTIONS tests/$${reader}_fuzzer corpus/$$reader \
	    -max_total_time=$(SECONDS_EACH) -timeout=60 -artifact_prefix=$$reader- || exit; done
endif
ifneq ($(filter server,$(READERS)),)
	scripts/setup.sh --python
	$(PIP) install $(IN_PLACE) -e .
	OMP_NUM_THREADS=1 build/python/bin/python tests/python/fuzz_server.py $(SECONDS_EACH)
endif

# The programs that the scripts in bench/ run.
bench: configure
	cmake --build build --parallel $(JOBS) --target tinyfuse tinyfuse_time tinyfuse_logits tinyfuse_tokens \
	  tinyfuse_endure tinyfuse_typing tinyfuse_calls

# The generated CUDA that is kept for readers. A test fails when it is out of date.
examples: tinyfuse
	for program in prefill decode; do \
	  build/tinyfuse dump models/gpt2.json --arch sm_90a --generated --program $$program || exit; \
	done > examples/gpt2.cu
	build/tinyfuse dump examples/identity.json --arch sm_90a > examples/identity.cu

setup:
	@scripts/setup.sh

configure:
	$(CMAKE) -S . -B build

clean:
	rm -rf build build-sanitize build-threads build-python build-files build-fuzz
