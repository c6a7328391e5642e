#include "moe/expert_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "moe/shape.hpp"

namespace warpwire::detail::moe {
namespace {

struct Numbers {
  std::atomic<std::uint32_t> last = 0;
};

Divisor even_divisor(const std::vector<int>& expert_ranks, int ranks) {
  const auto experts = static_cast<int>(expert_ranks.size());
  const Divisor divisor = Divisor::of(std::max(1, experts / ranks));
  for (int expert = 0; expert < experts; ++expert) {
    if (divisor.into(expert) != expert_ranks[expert]) return {0};
  }
  return divisor;
}

}  // namespace

std::uint32_t hash_of(const std::vector<int>& expert_ranks) {
  const std::string_view bytes(reinterpret_cast<const char*>(expert_ranks.data()), expert_ranks.size() * sizeof(int));
  return static_cast<std::uint32_t>(std::hash<std::string_view>{}(bytes));
}

ExpertTable::ExpertTable(Backend& backend, std::shared_ptr<std::byte> memory, const Shape& shape,
                         const MoeOptions& options, int rank)
    : backend_(&backend),
      memory_(std::move(memory)),
      shape_(shape),
      offsets_(shape, options.buffers),
      rank_(rank),
      counts_(options.counters),
      number_(++immortal<Numbers>().last) {
  std::vector<std::byte> image = take_placement(ranks_of_experts(shape.ranks, options));
  image.resize(offsets_.bytes);
  backend.upload(memory_.get(), image);
}

Table ExpertTable::for_buffer(int buffer) const {
  std::byte* base = memory_.get();
  return {.header = reinterpret_cast<TableHeader*>(base),
          .placements = reinterpret_cast<Placement*>(base + offsets_.placements),
          .rank_starts = reinterpret_cast<std::int32_t*>(base + offsets_.rank_starts),
          .experts_by_rank = reinterpret_cast<std::int32_t*>(base + offsets_.experts_by_rank),
          .totals = reinterpret_cast<std::uint64_t*>(base + offsets_.totals),
          .counters = counts_ ? reinterpret_cast<Counters*>(base + offsets_.counters) : nullptr,
          .tally = reinterpret_cast<std::uint32_t*>(base + offsets_.tallies) +
                   (shape_.by_expert() ? 0 : buffer * shape_.experts),
          .owner = number_,
          .bytes_read = static_cast<std::uint32_t>(shape_.by_expert() ? offsets_.totals : offsets_.bytes)};
}

int ExpertTable::place(const std::vector<int>& expert_ranks, Stream stream) {
  const int most = check_expert_ranks("set_expert_ranks", expert_ranks, shape_.experts, shape_.ranks);
  if (most > shape_.most_experts) {
    throw InvalidArgument(fmt::format(
        "set_expert_ranks: a rank would have {} experts, but this exchange of layout \"experts_padded\" has "
        "room for {}. Create it with expert_ranks that give some rank as many.",
        most, shape_.most_experts));
  }
  const std::vector<std::byte> image = take_placement(expert_ranks);
  backend_->copy(memory_.get(), image.data(), image.size(), stream);
  return most;
}

std::vector<Counters> ExpertTable::counters(Stream stream) const {
  if (!counts_) throw InvalidArgument("counters: this exchange keeps none. Create it with the option counters.");
  std::vector<Counters> counters(shape_.ranks);
  backend_->copy(counters.data(), memory_.get() + offsets_.counters, counters.size() * sizeof(Counters), stream);
  return counters;
}

std::vector<std::byte> ExpertTable::take_placement(const std::vector<int>& expert_ranks) {
  std::vector<std::vector<int>> experts_of(shape_.ranks);
  std::vector<Placement> placements;
  for (const int rank : expert_ranks) {
    placements.push_back({rank, static_cast<std::int32_t>(experts_of[rank].size())});
    experts_of[rank].push_back(static_cast<int>(placements.size()) - 1);
  }
  std::vector<std::int32_t> starts{0};
  std::vector<std::int32_t> by_rank;
  for (const std::vector<int>& experts : experts_of) {
    by_rank.insert(by_rank.end(), experts.begin(), experts.end());
    starts.push_back(static_cast<std::int32_t>(by_rank.size()));
  }
  local_experts_ = experts_of[rank_];
  const auto local = static_cast<std::int32_t>(local_experts_.size());
  shown_experts_ = std::max(shown_experts_, local);

  std::vector<std::byte> image(offsets_.counters);
  const auto write = [&](std::size_t offset, const auto& values) {
    std::memcpy(image.data() + offset, values.data(), values.size() * sizeof values[0]);
  };
  write(0, std::vector{TableHeader{number_, hash_of(expert_ranks), local, shown_experts_,
                                   even_divisor(expert_ranks, shape_.ranks)}});
  write(offsets_.placements, placements);
  write(offsets_.rank_starts, starts);
  write(offsets_.experts_by_rank, by_rank);
  return image;
}

}  // namespace warpwire::detail::moe
