// What the benchmarks that go through sizes have in common.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "warpwire/path.hpp"

namespace warpwire::bench {

struct Sweep {
  static constexpr std::size_t kMostBytes = std::size_t{1} << 30;

  std::vector<std::size_t> sizes() const {
    std::vector<std::size_t> all;
    for (std::size_t bytes = min_bytes; bytes <= max_bytes; bytes *= factor) all.push_back(bytes);
    return all;
  }

  std::size_t min_bytes = 8;
  std::size_t max_bytes = 8 << 20;
  int factor = 4;
  std::optional<int> iterations{};  ///< By default fewer for larger sizes.
  int warm_up = 5;
};

inline const char* name_of(Path path) {
  return std::array{"auto", "direct", "copy_engine", "network"}[static_cast<int>(path)];
}

inline double rounded(double figure) { return std::round(figure * 1e4) / 1e4; }

}  // namespace warpwire::bench
