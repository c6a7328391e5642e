// `warpwire bench put`, `get` and `barrier`: the device API's calls, as a user's kernel makes them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/device/channel_arguments.hpp"
#include "warpwire/communicator.hpp"

namespace warpwire::bench {

inline constexpr std::size_t kMostTransferBytes = std::size_t{1} << 30;
inline constexpr int kMostTransferBlocks = 128;

struct ChannelRequest {
  Manner manner;
  std::size_t min_bytes = 8;
  std::size_t max_bytes = 8 << 20;
  int factor = 4;
  std::optional<int> iterations;  ///< By default fewer for larger sizes.
  int warm_up = 5;
  std::optional<int> blocks;
};

struct ChannelResult {
  std::size_t bytes;
  double latency_us;
  double gigabytes_per_second;
  bool verified;
};

struct ChannelReport {
  bool verified() const;

  Manner manner;
  std::string backend;
  std::string device;
  int ranks;
  int ranks_on_device;
  int blocks;
  std::vector<ChannelResult> results;
};

/// Collective. Only rank 0's report has the times.
ChannelReport run_channel_benchmark(Communicator& comm, const ChannelRequest& request);

std::string as_table(const ChannelReport& report);
std::string as_json(const ChannelReport& report);

}  // namespace warpwire::bench
