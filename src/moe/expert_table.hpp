#pragma once

#include <vector>

#include "backend/backend.hpp"
#include "moe/table.hpp"

namespace warpwire::detail::moe {

/// The host's side of a Table: it fills it, changes it and reads its counters.
class ExpertTable {
 public:
  ExpertTable() = default;
  /// `memory` has the bytes that TableOffsets gives.
  ExpertTable(Backend& backend, std::shared_ptr<std::byte> memory, const Shape& shape, const MoeOptions& options,
              int rank);

  /// Different for each table of this process.
  std::uint32_t number() const { return number_; }
  const std::vector<int>& local_experts() const { return local_experts_; }
  const std::shared_ptr<std::byte>& memory() const { return memory_; }
  Table for_buffer(int buffer) const;

  /// Both wait for the stream. This returns the most experts on one rank.
  int place(const std::vector<int>& expert_ranks, Stream stream);
  std::vector<Counters> counters(Stream stream) const;

 private:
  std::vector<std::byte> take_placement(const std::vector<int>& expert_ranks);

  Backend* backend_ = nullptr;
  std::shared_ptr<std::byte> memory_;
  Shape shape_{};
  TableOffsets offsets_{shape_, 0};
  int rank_ = 0;
  bool counts_ = false;
  std::uint32_t number_ = 0;
  std::vector<int> local_experts_;
  int shown_experts_ = 0;
};

/// Equal on ranks that have the same list.
std::uint32_t hash_of(const std::vector<int>& expert_ranks);

}  // namespace warpwire::detail::moe
