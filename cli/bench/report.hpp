#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bench/config.hpp"
#include "bench/setting.hpp"

namespace warpwire::bench {

/// A time that a flag adds.
struct Figure {
  const char* title;
  const char* key;  ///< In the JSON.
  double us;
};

struct Result {
  int tokens;
  std::size_t rounds;
  std::int64_t rows;  ///< Received by all ranks, in all rounds.
  double dispatch_us;
  double combine_us;
  double round_trip_us;
  double floor_us;
  std::vector<Figure> asked_for{};
  bool verified = false;
};

struct Report {
  bool verified() const { return std::ranges::all_of(results, &Result::verified); }

  const Config& config;
  Setting setting;
  int nodes;
  bool threads;
  int blocks;
  std::vector<Result> results;
};

std::string as_table(const Report& report);
std::string as_json(const Report& report);

}  // namespace warpwire::bench
