#pragma once

#include <functional>

#include "bench/patterns.hpp"
#include "bench/workload.hpp"

namespace warpwire::bench {

/// An exchange and the arrays that one rank passes to it, used through the public API alone.
class ExchangeRig {
 public:
  /// Collective.
  ExchangeRig(Communicator& comm, const Config& config, int tokens_per_rank);

  /// Collective. Uploads this rank's ids and weights of all rounds, which must outlive the rig.
  void load(const std::vector<Round>& rounds);

  /// How a round is made.
  enum class Way {
    whole,
    halves,
    copied_in,        ///< With `--copy-in`: the results lie in an ordinary array.
    quantized_apart,  ///< With `--quantize`: by a kernel of its own, before a dispatch of fp8.
  };

  Dispatched dispatch(std::size_t round, Way way = Way::whole);
  /// Of whatever lies where that way has its results. In the expert layouts it is weighted.
  void combine(std::size_t round, const Routing& routing, Way way = Way::whole);

  /// Collective. Runs a round on new data, into poisoned buffers. The rows are checked through `patterns`, and the
  /// result tells whether all else that came is right.
  bool run_checked(std::size_t round, Patterns& patterns, Way way = Way::whole);

 private:
  MoeExchange& exchange_for(Way way) { return quantizing_ && way != Way::quantized_apart ? *quantizing_ : exchange_; }
  void* results_for(Way way) const { return way == Way::copied_in ? y_.data() : last_.output; }
  void quantize_apart(int tokens);
  /// Calls `visit(first_row, run)` for stretches of rows in use.
  void for_each_stretch(const Round& round, const std::function<void(std::size_t, RowRun)>& visit) const;
  bool describes_tokens(const Round& round, const Dispatched& got);
  bool describes_experts(const Round& round, const Dispatched& got);
  template <class T>
  bool holds(const void* array, const std::vector<T>& expected) {
    return download<T>(comm_, array, expected.size()) == expected;
  }

  Communicator& comm_;
  const Config& config_;
  std::optional<Window> window_;  ///< For two exchanges.
  MoeExchange exchange_;
  std::optional<MoeExchange> quantizing_;
  detail::KernelEntry quantize_rows_;
  std::size_t round_slots_;
  const std::vector<Round>* rounds_ = nullptr;
  View wide_x_;
  View x_;
  View scales_;
  View y_;
  View out_;
  View ids_;
  View weights_;
  View factors_;
  Dispatched last_;
};

}  // namespace warpwire::bench
