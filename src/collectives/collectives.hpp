#pragma once

#include <set>

#include "collectives/arguments.hpp"
#include "comm/window_memory.hpp"

namespace warpwire::detail {

/// The host side of a communicator's collectives: it checks each call, and chooses its kernel.
class Collectives {
 public:
  struct Call {
    collectives::Kind kind;
    const void* x;
    void* out;
    std::size_t count;  ///< The elements of the smaller array; in an all-to-all, those for each rank.
    Dtype dtype;
    CollectiveOptions options;
    bool on_the_device = false;  ///< The caller has made sure of where the arrays are.
  };

  /// Collective. It takes all that a call needs, so that the very first may be captured.
  explicit Collectives(CommState& comm);

  void run(const Call& call);
  const WindowMemory& workspace() const { return *workspace_; }

 private:
  collectives::Arguments check(const Call& call, Stream stream) const;
  std::shared_ptr<const WindowMemory> find_place(collectives::Arguments& arguments, Stream stream);
  bool try_push(collectives::Arguments arguments, Stream stream) const;
  void pull(collectives::Arguments arguments, Stream stream) const;
  void check_path(const Call& call) const;
  void cross_nodes(collectives::Arguments arguments, Stream stream) const;
  void copy_on_engines(const collectives::Arguments& arguments, const WindowMemory* window, Stream stream) const;

  CommState& comm_;
  int blocks_ = 0;  ///< The most that any call uses: the same on all ranks.
  KernelEntry push_words_;
  KernelEntry push_bytes_;
  KernelEntry pull_;
  KernelEntry meet_;
  KernelEntry across_;
  std::shared_ptr<const WindowMemory> workspace_;
  std::set<std::shared_ptr<const WindowMemory>> kept_for_graphs_;
};

}  // namespace warpwire::detail
