#pragma once

#include <vector>

#include "bench/device/pattern.hpp"
#include "bench/ranks.hpp"

namespace warpwire::bench {

/// Rows in device memory.
struct RowArray {
  RowArray(void* start, std::size_t bytes) : RowArray(start, bytes, bytes) {}
  RowArray(void* start, std::size_t bytes, std::size_t step) : data(start), row_bytes(bytes), stride(step) {}

  void* data;
  std::size_t row_bytes;
  std::size_t stride;
};

/// Writes patterns into rows, and compares rows with them, on the device.
class Patterns {
 public:
  Patterns(Communicator& comm, std::size_t max_keys);

  void fill(RowArray rows, Pattern pattern, const std::vector<std::uint32_t>& keys);
  void poison(RowArray rows, std::size_t count);
  void check(RowArray rows, Pattern pattern, const std::vector<std::uint32_t>& keys, int keys_per_row = 1);

  // The same for a run of bytes of any length, which takes `keys_for(bytes)` times as many keys.
  static std::size_t keys_for(std::size_t bytes) { return bytes / kSpanRowBytes + 1; }
  void fill_span(std::byte* data, std::size_t bytes, Pattern pattern, std::uint32_t key);
  /// `node_starts` are the keys, after the first, at which another node's part of the sum begins.
  void check_span(std::byte* data, std::size_t bytes, Pattern pattern, const std::vector<std::uint32_t>& keys,
                  const std::vector<std::size_t>& node_starts = {});

  /// Over all of this rank's checks so far.
  std::uint64_t wrong_elements();

 private:
  static constexpr std::size_t kSpanRowBytes = 64 << 10;

  void run_on_span(detail::KernelEntry kernel, std::byte* data, std::size_t bytes, Pattern pattern,
                   const std::vector<std::uint32_t>& keys, const std::vector<std::size_t>& node_starts);
  void run(detail::KernelEntry kernel, RowArray rows, Pattern pattern, std::size_t count, int keys_per_row);

  Communicator& comm_;
  detail::KernelEntry fill_;
  detail::KernelEntry check_;
  View keys_;
  View wrong_;
};

}  // namespace warpwire::bench
