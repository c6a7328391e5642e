#pragma once

#include "amd/pretended/engines.hpp"

namespace warpwire::pretended {

/// A queue's way to memory. It checks for each packet that the queue joins the right two GPUs: a window is mapped for
/// one GPU, so a queue that was made on another faults, and the owner of the far memory decides the engine.
class Link : public Bus {
 public:
  explicit Link(QueuePlace place) : place_(place) {}

  const QueuePlace& place() const { return place_; }
  std::optional<int> peer() const { return peer_; }

  void copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) override;
  void store(std::uint64_t to, std::uint64_t value, std::uint64_t bytes) override;
  void add(std::uint64_t to, std::uint64_t amount) override;
  bool is_host_memory(std::uint64_t address) override;

 private:
  void lead_to(int peer);
  void reach_word_of(int owner);

  QueuePlace place_;
  std::optional<int> peer_;
};

}  // namespace warpwire::pretended
