#!/usr/bin/env bash
# gpu.sh [STEP...]
# Builds, tests and benchmarks on a machine with an NVIDIA GPU. It needs no network. With no step it runs them all.
#
#   build      for this machine's GPU, into build/gpu
#   test       the tests that need a GPU; a skip is a failure
#   test-mps   the tests of the device API and the collectives, with ranks as processes under MPS
#   memcheck   the suite under compute-sanitizer, on both row paths
#   soak       a million rounds of mixed sizes with random delays
#   bench      the standard shape, with ranks as threads
#   shapes     the other models, 2 and 4 ranks, and 4 SMs a rank
#   layouts    each layout beside its floor, in halves, and when it quantises
#   mps        the standard shape with ranks as processes, under an MPS daemon of its own
#   primitives barrier, put, get and the collectives, under MPS
#   nvshmem    NVSHMEM's barrier and put, likewise. It needs MPI and the nvidia-nvshmem wheel
#   network    2 nodes of 4 ranks over loopback, the put beside plain UCX, and the ring's rate, under MPS
#   wheel      builds the Python package and installs it in build/gpu-python. It needs scikit-build-core and nanobind
#   pytest     the Python tests on the GPU, under MPS unless they kill a rank. They need torch, transformers, CuPy, JAX,
#              pytest and Hypothesis
#   host-time  what an eager call from Python costs the host, under MPS
#   all-reduce ours beside the Triton example's and torch's symmetric memory, under MPS
#   triton     put and get from Triton, under MPS
#   compat     a round trip through each drop-in module beside the native calls, under MPS
#   flashinfer the exchange beside FlashInfer's, in green contexts, and the chart of both in docs/. It needs
#              flashinfer-python, so runs only if named
#
# WARPWIRE_UCX=DIR   a UCX for the tests and network. By default build/ucx
# ROUTING_LOG=FILE   an OLMoE router log that test, bench, mps and network also replay
# FLOOR_PROBE=FILE   a CUDA program that takes a token count and prints a "floor:" line; bench also runs it
# PROXY_PROBE=FILE   one that takes "proxy" and prints a bare proxy's round trip; primitives also runs it
set -euo pipefail
cd "$(dirname "$0")/.."
build=build/gpu
of_ranks='DeviceApi.*:Channel.*:Transfer.*:Collective.*'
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
  [[ -z ${ROUTING_LOG:-} ]] || timeout 600 "$build/bin/warpwire_suite" --target=cuda --routing="$ROUTING_LOG" '--gtest_filter=*RouterLog'
}

step_memcheck() {
  # Some tests make driver calls fail on purpose.
  local memcheck=(timeout 900 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1
    "$build/bin/warpwire_suite" --target=cuda --slow --gtest_brief=1)
  # Under the sanitizer, ranks whose kernels wait for each other cannot be threads of one process.
  local as_processes=("$build/bin/warpwire" run -n 8 -- "${memcheck[@]}" --rank-per-process)
  "${memcheck[@]}" "--gtest_filter=-Moe*:$of_ranks:Processes.SeveralThreads*"
  WARPWIRE_ROW_PATH=vector "${as_processes[@]}" "--gtest_filter=Moe*:$of_ranks"
  WARPWIRE_ROW_PATH=bulk "${as_processes[@]}" '--gtest_filter=Moe*'
}

step_soak() { timeout 900 "$build/bin/warpwire_suite" --target=cuda --soak=1000000 '--gtest_filter=Soak.*'; }

benchmark() {
  local bench=(timeout 300 "$build/bin/warpwire" bench moe --backend cuda --ranks 8 "$@")
  "${bench[@]}" --tokens "$(IFS=, && echo "${sizes[*]}")"
  [[ -z ${ROUTING_LOG:-} ]] || "${bench[@]}" --model olmoe --routing "$ROUTING_LOG"
}

step_layouts() {
  local bench=(timeout 300 "$build/bin/warpwire" bench moe --backend cuda --ranks 8 --threads --halves)
  for layout in tokens experts; do
    "${bench[@]}" --layout $layout --tokens 1,16,128,1024,4096
    "${bench[@]}" --layout $layout --tokens 128,4096 --quantize
  done
  "${bench[@]}" --layout experts_padded --tokens 1,128
  # The worst case would not fit eight times on one card.
  "${bench[@]}" --layout experts_padded --tokens 4096 --capacity 1280
}

step_shapes() {
  local bench=(timeout 300 "$build/bin/warpwire" bench moe --backend cuda --threads)
  for model in kimi-k2 qwen3-235b gpt-oss olmoe mixtral; do "${bench[@]}" --ranks 8 --model $model --tokens 1,128,1024; done
  for ranks in 4 2; do "${bench[@]}" --ranks $ranks --tokens 1,128,1024; done
  "${bench[@]}" --ranks 8 --blocks 4 --tokens 4096
}

step_bench() {
  benchmark --threads --copy-in --tail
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

step_test-mps() {
  CUDA_DEVICE_MAX_CONNECTIONS=8 under_mps timeout 600 "$build/bin/warpwire" run -n 8 -- \
    "$build/bin/warpwire_suite" --target=cuda --rank-per-process --gtest_brief=1 "--gtest_filter=$of_ranks"
}

primitives() {
  bench() { timeout 120 "$build/bin/warpwire" bench "$@" --backend cuda --ranks 8; }
  bench barrier
  bench put -C signal -e 8K -f 1024
  for verb in put get; do
    for path in direct copy_engine; do bench $verb -t $path -b 64 -e 64M -f 32; done
  done
  for name in all-reduce reduce-scatter all-gather all-to-all; do bench $name -b 16K -e 64M -f 64; done
  for name in all-gather all-to-all; do bench $name -t copy_engine -b 16K -e 64M -f 64; done
  nvcc -O3 -std=c++17 bench/cuda_memcpy.cu -o $build/cuda_memcpy
  timeout 60 $build/cuda_memcpy
  [[ -n ${PROXY_PROBE:-} ]] || return 0
  nvcc -O3 -std=c++17 -arch=native "$PROXY_PROBE" -lcuda -o $build/proxy_probe
  timeout 120 $build/proxy_probe proxy
}

step_primitives() { under_mps primitives; }

network() {
  local run=(timeout 600 "$build/bin/warpwire" run)
  local suite=("${run[@]}" -n 8 -- "$build/bin/warpwire_suite" --target=cuda --rank-per-process --nodes=2 --gtest_brief=1)
  # The smallest use first.
  "${run[@]}" -n 2 --nodes 2 -- "$build/bin/ucx_put" cuda
  "${suite[@]}" '--gtest_filter=Channel.*:Transfer.Puts*:Collective.*:MoeFormats.Every*:MoeNodes.*'
  [[ -z ${ROUTING_LOG:-} ]] || "${suite[@]}" --routing="$ROUTING_LOG" '--gtest_filter=*RouterLog'
  timeout 300 "$build/bin/warpwire" bench moe --backend cuda --ranks 8 --nodes 2 --tokens 1,128
  timeout 120 "$build/bin/ring_rate_cuda"
}

step_network() { CUDA_DEVICE_MAX_CONNECTIONS=8 under_mps network; }

step_nvshmem() {
  local home mpi
  home=$(python3 -c 'import nvidia.nvshmem as package; print(package.__path__[0])')
  read -ra mpi <<<"$(mpicxx --showme:compile) $(mpicxx --showme:link)"
  nvcc -O3 -std=c++17 -arch=native -rdc=true -DOMPI_SKIP_MPICXX -I"$home/include" bench/nvshmem_primitives.cu \
    "${mpi[@]}" -L"$home/lib" -lnvshmem_device -l:libnvshmem_host.so.3 -o $build/nvshmem_primitives
  LD_LIBRARY_PATH=$home/lib:${LD_LIBRARY_PATH:-} CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=12 NVSHMEM_REMOTE_TRANSPORT=none \
    NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=lo OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 under_mps timeout 60 \
    mpirun -n 8 --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo $build/nvshmem_primitives
}

step_wheel() {
  CMAKE_ARGS="-DWARPWIRE_CUDA=ON -DWARPWIRE_CUDA_ARCHITECTURES=$(architecture)" SKBUILD_BUILD_DIR=build/gpu-wheel \
    timeout 900 python3 -m pip install --quiet --no-deps --no-build-isolation --upgrade --target build/gpu-python .
}

step_pytest() {
  local pytest=(timeout 1800 python3 -m pytest --quiet --backend=cuda)
  # Killing a client of MPS can fail the others.
  local killing=tests/python/test_recovery.py
  under_mps "${pytest[@]}" --ignore=$killing
  "${pytest[@]}" $killing
}

step_host-time() { under_mps timeout 300 python3 bench/host_time.py; }

step_all-reduce() {
  PYTHONPATH+=:examples/python TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1 GLOO_SOCKET_IFNAME=lo under_mps timeout 120 \
    python3 -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=8 bench/torch_all_reduce.py
}

step_triton() { under_mps timeout 300 python3 -m warpwire run -n 2 -- python3 bench/triton_put_get.py; }

step_compat() { under_mps timeout 300 python3 bench/compat_round_trip.py --backend cuda; }

step_flashinfer() {
  # The first run compiles FlashInfer's module.
  timeout 1800 python3 bench/flashinfer_all_to_all.py --plain 128 --json >$build/flashinfer.json
  timeout 300 "$build/bin/warpwire" bench moe --backend cuda --ranks 8 --threads --tokens 1,16,128,1024,4096 --json \
    >$build/ours.json
  python3 scripts/chart.py $build/ours.json $build/flashinfer.json
}

(($# > 0)) || set -- build test test-mps memcheck soak bench shapes layouts mps primitives network nvshmem \
  wheel pytest host-time all-reduce triton compat
for step in "$@"; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "$0: \"$step\" is not a step. The top of this script lists them." >&2
    exit 2
  fi
  echo "== $step (at $SECONDS s)"
  "step_$step"
done
