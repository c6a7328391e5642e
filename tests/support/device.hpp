// Device memory and test kernels, on whichever target the suite runs.
#pragma once

#include <cstring>
#include <random>

#include "support/kernel_arguments.hpp"
#include "support/ranks.hpp"
#include "test_program.hpp"

namespace warpwire::test {

using Bytes = std::vector<std::uint8_t>;

inline Bytes random_bytes(std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(count + 8);
  for (std::size_t at = 0; at < count; at += 8) {
    const std::uint64_t word = random() | 0x0101010101010101;
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(count);
  return bytes;
}

template <class T>
std::vector<T> download(Communicator& comm, const void* data, std::size_t count) {
  std::vector<T> values(count);
  comm.copy(values.data(), data, count * sizeof(T));
  return values;
}

template <class T>
void upload(Communicator& comm, void* data, const std::vector<T>& values) {
  comm.copy(data, values.data(), values.size() * sizeof(T));
}

template <class T>
View on_device(Communicator& comm, const std::vector<T>& values) {
  View view = comm.allocate_local(values.size() * sizeof(T));
  upload(comm, view.data(), values);
  return view;
}

/// Compares every element, and shows the first that differs.
template <class T>
::testing::AssertionResult same(const std::vector<T>& actual, const std::vector<T>& expected) {
  if (actual == expected) return ::testing::AssertionSuccess();
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "the sizes differ";
  const auto [mine, theirs] = std::mismatch(actual.begin(), actual.end(), expected.begin());
  return ::testing::AssertionFailure() << "element " << mine - actual.begin() << " of " << actual.size() << " is "
                                       << +*mine << ", not " << +*theirs;
}

/// Launches kernels.cpp's kernels. Making one loads them, so do that before any rank's kernel waits.
class Kernels {
 public:
  explicit Kernels(Communicator& comm, int warps = 4) : comm_(comm), warps_(warps), report_(comm.allocate_local(4096)) {
    entry("delay");
  }

  int warps() const { return std::min(warps_, backend_of(comm_).device().max_warps); }

  void run(const char* name, Arguments arguments, int blocks = 1, OptionalStream stream = {}) {
    arguments.comm = comm_.handle();
    arguments.report = report_.data<std::uint64_t>();
    detail::launch_kernel(
        *detail::state_of(comm_), entry(name),
        {.blocks = blocks, .warps = warps(), .shared_bytes = arguments.staging_bytes * warps(), .stream = stream},
        std::array{detail::KernelArgument{&arguments, sizeof arguments}});
  }

  void fill(void* to, std::size_t bytes, std::uint8_t value, OptionalStream stream = {}) {
    run("fill", {.value = value, .bytes = bytes, .to = to}, blocks_for(bytes), stream);
  }
  void copy(void* to, const void* from, std::size_t bytes) {
    run("copy", {.bytes = bytes, .from = from, .to = to}, blocks_for(bytes));
  }
  void compare(void* a, const void* b, std::size_t bytes) {
    run("compare", {.bytes = bytes, .from = b, .to = a}, blocks_for(bytes));
  }
  void delay(double seconds, OptionalStream stream = {}) {
    run("delay", {.value = static_cast<std::uint64_t>(seconds * 1e9)}, 1, stream);
  }

  /// It can be read after an error too.
  std::vector<std::uint64_t> report(std::size_t words) {
    std::vector<std::uint64_t> values(words);
    backend_of(comm_).copy(values.data(), report_.data(), words * sizeof values[0], comm_.stream());
    return values;
  }
  std::uint64_t report() { return report(1)[0]; }

 private:
  static int blocks_for(std::size_t bytes) { return under_test().is_gpu() && bytes > 4096 ? 256 : 1; }
  detail::KernelEntry entry(const char* name) { return load_required(backend_of(comm_), detail::test_program(), name); }

  Communicator& comm_;
  int warps_;
  View report_;
};

}  // namespace warpwire::test
