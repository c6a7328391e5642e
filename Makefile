# Front door to the CMake presets. Each target first installs the packages that are missing.
#   PRESET=debug|asan|tsan   another build
#   CMAKE_FLAGS=...          for example -DWARPWIRE_CUDA=OFF

PRESET ?= release
BUILD := build/$(PRESET)

.PHONY: demo build test test-full lint format clean configure

demo: configure
	cmake --build --preset $(PRESET) --target warpwire_cli
	$(BUILD)/bin/warpwire bench moe --threads

build: configure
	cmake --build --preset $(PRESET)

test: build
	ctest --preset $(PRESET)

# Races show in few runs, so this repeats the tests that could have one.
test-full: test
	ctest --preset $(PRESET) --repeat until-fail:20 --tests-regex '^(cpu|cuda|fiber|host)'

lint: configure
	scripts/install-packages.sh lint
	scripts/lint.sh $(BUILD)

format:
	scripts/install-packages.sh lint
	scripts/lint.sh --format

configure:
	scripts/install-packages.sh build
	cmake --preset $(PRESET) --log-level=WARNING $(CMAKE_FLAGS)

clean:
	rm -rf build
