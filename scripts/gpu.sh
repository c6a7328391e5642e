#!/usr/bin/env bash
# gpu.sh [STEP...]
# Builds, tests and benchmarks on a machine with an NVIDIA GPU. It needs no network. With no step it runs them all.
#
#   build      for this machine's GPU, into build/gpu
#   test       the tests that need a GPU; a skip is a failure
#   memcheck   the suite under compute-sanitizer, on both row paths
#   bench      the standard shape, with ranks as threads
#   mps        the same with ranks as processes, under an MPS daemon of its own
#   wheel      builds the Python package and installs it in build/gpu-python. It needs scikit-build-core and nanobind
#   pytest     the Python tests on the GPU, under MPS. They need torch, transformers, CuPy, pytest and Hypothesis
#   host-time  what an eager call from Python costs the host, under MPS
#
# ROUTING_LOG=FILE   an OLMoE router log that bench and mps also replay
# FLOOR_PROBE=FILE   a CUDA program that takes a token count and prints a "floor:" line; bench also runs it
set -euo pipefail
cd "$(dirname "$0")/.."
build=build/gpu
sizes=(1 16 128 1024 4096 8192)

export PYTHONPATH=$PWD/build/gpu-python${PYTHONPATH:+:$PYTHONPATH}

architecture() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader | head -n 1 | tr -d . | sed 's/^90$/90a/'
}

step_build() {
  cmake --preset release -B $build --log-level=WARNING -DWARPWIRE_CUDA=ON -DWARPWIRE_REQUIRE_GPU=ON \
    -DWARPWIRE_CUDA_ARCHITECTURES="$(architecture)"
  timeout 900 cmake --build $build -- --quiet
}

step_test() {
  timeout 900 ctest --test-dir $build --label-regex gpu --no-tests=error --output-on-failure
}

step_memcheck() {
  # Some tests make driver calls fail on purpose.
  local memcheck=(timeout 900 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1
    "$build/bin/warpwire_suite" --target=cuda --slow --gtest_brief=1)
  # Under the sanitizer, ranks whose kernels wait for each other cannot be threads of one process.
  local as_processes=("$build/bin/warpwire" run -n 8 -- "${memcheck[@]}" --rank-per-process)
  "${memcheck[@]}" '--gtest_filter=-Moe*:DeviceApi.*:Channel.*:Transfer.*'
  WARPWIRE_ROW_PATH=vector "${as_processes[@]}" '--gtest_filter=Moe*:DeviceApi.*:Channel.*:Transfer.*'
  WARPWIRE_ROW_PATH=bulk "${as_processes[@]}" '--gtest_filter=Moe*'
}

benchmark() {
  local bench=(timeout 300 "$build/bin/warpwire" bench moe --backend cuda --ranks 8 "$@")
  "${bench[@]}" --tokens "$(IFS=, && echo "${sizes[*]}")"
  [[ -z ${ROUTING_LOG:-} ]] || "${bench[@]}" --model olmoe --routing "$ROUTING_LOG"
}

step_bench() {
  benchmark --threads
  [[ -n ${FLOOR_PROBE:-} ]] || return 0
  nvcc -O3 -std=c++17 -arch=native "$FLOOR_PROBE" -o $build/floor_probe
  for tokens in "${sizes[@]}"; do timeout 120 $build/floor_probe "$tokens" | grep '^floor:'; done
}

under_mps() (
  folder=$(mktemp -d)
  export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
  nvidia-cuda-mps-control -d
  trap 'echo quit | timeout 60 nvidia-cuda-mps-control; rm -rf "$folder"' EXIT
  "$@"
)

step_mps() { under_mps benchmark; }

step_wheel() {
  CMAKE_ARGS="-DWARPWIRE_CUDA=ON -DWARPWIRE_CUDA_ARCHITECTURES=$(architecture)" SKBUILD_BUILD_DIR=build/gpu-wheel \
    timeout 900 python3 -m pip install --quiet --no-deps --no-build-isolation --upgrade --target build/gpu-python .
}

step_pytest() { under_mps timeout 1800 python3 -m pytest --quiet --backend=cuda; }

step_host-time() { under_mps timeout 300 python3 bench/host_time.py; }

(($# > 0)) || set -- build test memcheck bench mps wheel pytest host-time
for step in "$@"; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "$0: \"$step\" is not a step. The top of this script lists them." >&2
    exit 2
  fi
  echo "== $step (at $SECONDS s)"
  "step_$step"
done
