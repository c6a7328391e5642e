// NVSHMEM's barrier, and its put with a signal, timed as `warpwire bench barrier` and `bench put -C signal` time ours:
// inside one kernel, as the median of five launches. Each runs at every scope, so that its best can be taken.
// Start it with `mpirun -n 8`; scripts/gpu.sh builds and runs it.
#include <mpi.h>
#include <nvshmem.h>
#include <nvshmemx.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr int kWarmUp = 5;
constexpr int kLaunches = 5;
constexpr std::size_t kMostBytes = 8192;

void require(bool ok, const char* what) {
  if (ok) return;
  std::fprintf(stderr, "nvshmem_primitives: %s failed\n", what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

__device__ std::uint64_t now_ns() {
  std::uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

template <int kThreads>
__global__ void barriers(int rounds, std::uint64_t* ns) {
  std::uint64_t start = 0;
  for (int round = -kWarmUp; round < rounds; ++round) {
    if (round == 0) start = now_ns();
    if constexpr (kThreads == 1) nvshmem_barrier_all();
    if constexpr (kThreads == 32) nvshmemx_barrier_all_warp();
    if constexpr (kThreads > 32) nvshmemx_barrier_all_block();
  }
  if (threadIdx.x == 0) *ns = now_ns() - start;
}

struct PingPong {
  char* to;
  const char* from;
  std::size_t bytes;
  std::uint64_t* signal;
  std::uint64_t count;  ///< Of that signal so far.
  int rounds;
  std::uint64_t* ns;
};

template <int kThreads>
__global__ void ping_pong(PingPong p) {
  const int me = nvshmem_my_pe();
  const auto put = [&] {
    if constexpr (kThreads == 1)
      nvshmem_putmem_signal_nbi(p.to, p.from, p.bytes, p.signal, p.count, NVSHMEM_SIGNAL_SET, 1 - me);
    if constexpr (kThreads == 32)
      nvshmemx_putmem_signal_nbi_warp(p.to, p.from, p.bytes, p.signal, p.count, NVSHMEM_SIGNAL_SET, 1 - me);
    if constexpr (kThreads > 32)
      nvshmemx_putmem_signal_nbi_block(p.to, p.from, p.bytes, p.signal, p.count, NVSHMEM_SIGNAL_SET, 1 - me);
  };
  std::uint64_t start = 0;
  for (int round = -kWarmUp; round < p.rounds; ++round) {
    if (round == 0) start = now_ns();
    ++p.count;
    if (me == 0) put();
    if (threadIdx.x == 0) nvshmem_signal_wait_until(p.signal, NVSHMEM_CMP_GE, p.count);
    if constexpr (kThreads > 1) __syncthreads();
    if (me == 1) put();
  }
  if (threadIdx.x == 0) *p.ns = now_ns() - start;
}

std::vector<char> data_of(int rank, std::size_t bytes, std::uint64_t seed) {
  std::mt19937_64 random(2 * seed + rank);
  std::vector<char> data(bytes);
  for (char& byte : data) byte = static_cast<char>(random() | 1);
  return data;
}

class Bench {
 public:
  Bench()
      : to_(static_cast<char*>(nvshmem_calloc(kMostBytes, 1))),
        from_(static_cast<char*>(nvshmem_calloc(kMostBytes, 1))),
        signal_(static_cast<std::uint64_t*>(nvshmem_calloc(1, sizeof(std::uint64_t)))) {
    require(to_ && from_ && signal_ && cudaMalloc(&ns_, sizeof *ns_) == cudaSuccess, "allocating");
  }

  template <int kThreads>
  void run() {
    constexpr int kRounds = 1000;
    const double barrier = median_us([&] { barriers<kThreads><<<1, kThreads>>>(kRounds, ns_); }) / kRounds;
    const double small = put_us<kThreads>(8);
    const double large = put_us<kThreads>(kMostBytes);
    if (me_ == 0) std::printf("%8d %10.2f %10.2f %10.2f\n", kThreads, barrier, small, large);
  }

 private:
  template <class Launch>
  double median_us(Launch launch) {
    std::vector<std::uint64_t> samples(kLaunches);
    for (std::uint64_t& ns : samples) {
      MPI_Barrier(MPI_COMM_WORLD);
      launch();
      require(cudaMemcpy(&ns, ns_, sizeof ns, cudaMemcpyDeviceToHost) == cudaSuccess, "a kernel");
    }
    std::sort(samples.begin(), samples.end());
    return static_cast<double>(samples[kLaunches / 2]) / 1e3;
  }

  template <int kThreads>
  double put_us(std::size_t bytes) {
    constexpr int kRounds = 200;
    const std::uint64_t seed = signals_;
    cudaMemcpy(from_, data_of(me_, bytes, seed).data(), bytes, cudaMemcpyHostToDevice);
    const double us = median_us([&] {
      if (me_ < 2) ping_pong<kThreads><<<1, kThreads>>>({to_, from_, bytes, signal_, signals_, kRounds, ns_});
      signals_ += kWarmUp + kRounds;
    });
    std::vector<char> received(bytes);
    cudaMemcpy(received.data(), to_, bytes, cudaMemcpyDeviceToHost);
    require(me_ >= 2 || received == data_of(1 - me_, bytes, seed), "the check of the data");
    return us / kRounds / 2;
  }

  int me_ = nvshmem_my_pe();
  char* to_;
  char* from_;
  std::uint64_t* signal_;
  std::uint64_t* ns_ = nullptr;
  std::uint64_t signals_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  int gpus = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(ranks >= 2, "finding a second rank");
  require(cudaGetDeviceCount(&gpus) == cudaSuccess && cudaSetDevice(rank % gpus) == cudaSuccess, "finding a GPU");

  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  if (rank == 0) nvshmemx_get_uniqueid(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_set_attr_uniqueid_args(rank, ranks, &id, &attributes);
  require(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0, "nvshmemx_init_attr");

  Bench bench;
  if (rank == 0) {
    std::printf("NVSHMEM %d.%d.%d, %d ranks, in us; a put is half of a put and its answer\n%8s %10s %10s %10s\n",
                NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION, ranks,
                "threads", "barrier", "put 8 B", "put 8 KiB");
  }
  bench.run<1>();
  bench.run<32>();
  bench.run<128>();
  bench.run<512>();
  nvshmem_finalize();
  MPI_Finalize();
}
