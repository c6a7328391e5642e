// `warpwire bench put`, `get` and `barrier`: the device API's calls, as a user's kernel makes them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/device/channel_arguments.hpp"
#include "bench/setting.hpp"
#include "bench/sweep.hpp"
#include "warpwire/communicator.hpp"

namespace warpwire::bench {

inline constexpr int kMostTransferBlocks = 128;

struct ChannelRequest {
  Manner manner;
  Sweep sweep;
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
  Setting setting;
  int blocks;
  std::vector<ChannelResult> results;
};

/// Collective. Only rank 0's report has the times.
ChannelReport run_channel_benchmark(Communicator& comm, ChannelRequest request);

std::string as_table(const ChannelReport& report);
std::string as_json(const ChannelReport& report);

}  // namespace warpwire::bench
