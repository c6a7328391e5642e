// The rate of cudaMemcpyAsync within one GPU at 64 MiB, taken as `warpwire bench put` takes a bandwidth: eight copies
// in a row, as the median of five such runs. scripts/gpu.sh builds and runs it.
#include <algorithm>
#include <array>
#include <cstdio>
#include <random>
#include <vector>

int main() {
  constexpr std::size_t kBytes = 64 << 20;
  constexpr int kCopies = 8;
  std::vector<std::uint64_t> data(kBytes / sizeof(std::uint64_t));
  std::generate(data.begin(), data.end(), std::mt19937_64());
  void* from = nullptr;
  void* to = nullptr;
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  cudaMalloc(&from, kBytes);
  cudaMalloc(&to, kBytes);
  cudaEventCreate(&start);
  cudaEventCreate(&end);
  cudaMemcpy(from, data.data(), kBytes, cudaMemcpyHostToDevice);

  std::array<float, 5> milliseconds{};
  for (float& sample : milliseconds) {
    cudaEventRecord(start);
    for (int copy = 0; copy < kCopies; ++copy) cudaMemcpyAsync(to, from, kBytes, cudaMemcpyDeviceToDevice);
    cudaEventRecord(end);
    cudaEventSynchronize(end);
    cudaEventElapsedTime(&sample, start, end);
  }
  std::vector<std::uint64_t> copied(data.size());
  cudaMemcpy(copied.data(), to, kBytes, cudaMemcpyDeviceToHost);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess || copied != data) {
    std::fprintf(stderr, "cuda_memcpy: the copy is wrong (%s)\n", cudaGetErrorString(error));
    return 1;
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  std::printf("cudaMemcpyAsync of 64 MiB: %.0f GB/s\n", kCopies * (kBytes / 1e6) / milliseconds[2]);
}
