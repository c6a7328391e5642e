#include "bench/floor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/log.hpp"
#include "bench_program.hpp"

namespace warpwire::bench {
namespace {

using detail::round_up;

constexpr int kContestReplays = 3;
constexpr std::size_t kFinalists = 3;

/// On the CPU each rank moves its own tokens. On a GPU the first of its ranks moves them all.
std::vector<int> ranks_served(const Communicator& comm) {
  if (comm.backend() == "cpu") return {comm.rank()};
  std::vector<int> ranks;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (share_device(comm, rank, comm.rank())) ranks.push_back(rank);
  }
  return ranks.front() == comm.rank() ? ranks : std::vector<int>{};
}

}  // namespace

Floor::Floor(Communicator& comm, const Config& config, std::vector<const Round*> rounds, int blocks_per_rank)
    : comm_(comm),
      rounds_(std::move(rounds)),
      top_k_(config.shape.top_k),
      fan_out_(std::min(top_k_, comm.size())),
      served_(ranks_served(comm)),
      blocks_(blocks_per_rank * static_cast<int>(served_.size())) {
  // A dispatched row is the token, its scales, and an id and a weight for each slot.
  dispatch_.row_bytes = round_up(config.token_bytes() + config.shape.scale_bytes + std::size_t{8} * top_k_, 16);
  combine_.row_bytes = round_up(config.result_bytes(), 16);
  std::vector<std::size_t> most_rows(comm.size(), 1);
  for (const Round* round : rounds_) {
    for (int rank = 0; rank < comm.size(); ++rank)
      most_rows[rank] = std::max(most_rows[rank], round->received(rank).size());
  }

  // Where one rank serves all, a phase's arrays lie end to end, since at small sizes each further page costs time.
  const bool in_window = std::cmp_not_equal(all_gather(comm, served_.size())[0], comm.size());
  const std::size_t most_tokens = tokens_served(*rounds_[0]);
  std::size_t own_bytes = 0;
  std::size_t window_bytes = 0;
  const auto take = [](std::size_t& used, std::size_t bytes) {
    return std::exchange(used, used + round_up(bytes, kLineBytes));
  };
  for (Phase* phase : {&dispatch_, &combine_}) {
    phase->stride = round_up(phase->row_bytes, kLineBytes);
    phase->places_offset = take(own_bytes, rounds_.size() * most_tokens * fan_out_ * sizeof(std::uint32_t));
    phase->rows_offset = take(own_bytes, most_tokens * phase->stride);
    const std::size_t window_offset = take(window_bytes, std::ranges::max(most_rows) * phase->stride);
    for (const std::size_t rows : most_rows) {
      phase->shared_offsets.push_back(in_window ? window_offset : take(own_bytes, rows * phase->stride));
    }
  }
  own_ = comm.allocate_local(served_.empty() ? 0 : own_bytes);
  if (in_window) window_ = comm.allocate(window_bytes);
  shared_base_ = in_window ? window_->handle().base : own_.data();
  for (Phase* phase : {&dispatch_, &combine_}) {
    for (int rank = 0; in_window && rank < comm.size(); ++rank)
      phase->shared_offsets[rank] += rank * window_->handle().stride;
    upload_places(*phase);
  }
}

std::size_t Floor::tokens_served(const Round& round) const {
  std::size_t tokens = 0;
  for (const int rank : served_) tokens += round.tokens(rank);
  return tokens;
}

void Floor::upload_places(const Phase& phase) {
  const std::size_t most_tokens = tokens_served(*rounds_[0]);
  std::vector<std::uint32_t> places(rounds_.size() * most_tokens * fan_out_, kNoPlace);
  for (std::size_t i = 0; i < rounds_.size(); ++i) {
    std::size_t token = i * most_tokens;
    for (const int rank : served_) {
      for (int index = 0; index < rounds_[i]->tokens(rank); ++index, ++token) {
        std::size_t at = token * fan_out_;
        for (const Place place : rounds_[i]->places({rank, index})) {
          const std::size_t offset = phase.shared_offsets[place.rank] + place.row * phase.stride;
          if (offset / kLineBytes >= kNoPlace)
            throw InvalidArgument("The floor cannot address more than 512 GiB. Lower --tokens.");
          places[at++] = static_cast<std::uint32_t>(offset / kLineBytes);
        }
      }
    }
  }
  comm_.copy(own_.data() + phase.places_offset, places.data(), places.size() * sizeof places[0]);
}

RowArray Floor::shared_rows(const Phase& phase, int rank) const {
  return {shared_base_ + phase.shared_offsets[rank], phase.row_bytes, phase.stride};
}

void Floor::launch(const Variant& variant, std::size_t round) const {
  const Phase& phase = *variant.phase;
  const auto row_bytes = static_cast<std::uint32_t>(phase.row_bytes);
  const std::uint32_t piece_bytes = variant.piece_bytes != 0 ? variant.piece_bytes : row_bytes;
  const std::uint32_t pieces = detail::divide_up(row_bytes, piece_bytes);
  const int blocks = std::max(1, blocks_ / variant.fewer_blocks);
  const FloorArguments arguments{.window = shared_base_,
                                 .places = reinterpret_cast<const std::uint32_t*>(own_.data() + phase.places_offset) +
                                           round * tokens_served(*rounds_[0]) * fan_out_,
                                 .rows = own_.data() + phase.rows_offset,
                                 .row_stride = static_cast<std::uint32_t>(phase.stride),
                                 .row_bytes = row_bytes,
                                 .fan_out = static_cast<std::uint32_t>(fan_out_),
                                 .items = static_cast<std::uint32_t>(tokens_served(*rounds_[round]) * pieces),
                                 .pieces = pieces,
                                 .piece_bytes = piece_bytes,
                                 .staging_bytes = variant.staging_bytes,
                                 .per_piece = detail::divide_up(std::uint64_t{1} << 40, pieces)};
  backend_of(comm_).launch_with(variant.kernel,
                                {blocks, variant.warps, std::size_t{variant.staging_bytes} * variant.warps}, arguments,
                                comm_.stream());
}

Trial Floor::trial(const std::vector<Variant>& sequence) const {
  const auto queue = [this, sequence](int pass) {
    for (const Variant& variant : sequence) launch(variant, pass % rounds_.size());
  };
  // A rank that waited at a gate would take an SM from the launch that serves it.
  return {queue, comm_.backend() == "cpu", !served_.empty()};
}

std::vector<Floor::Variant> Floor::fastest(std::vector<Variant> variants, const Phase& phase, Stopwatch& stopwatch,
                                           int passes) const {
  detail::Backend& backend = backend_of(comm_);
  constexpr std::size_t kStaticSharedBytes = 9 << 10;
  std::vector<Trial> trials;
  std::vector<Variant> usable;
  for (Variant& variant : variants) {
    const auto kernel = backend.load(detail::bench_program(), variant.name);
    const std::size_t staging = std::size_t{variant.staging_bytes} * variant.warps;
    const bool enough_warps = variant.name != std::string_view("gather_one") ||
                              tokens_served(*rounds_[0]) * detail::divide_up(phase.row_bytes, variant.piece_bytes) <=
                                  static_cast<std::size_t>(blocks_) * variant.warps;
    const bool fits = staging == 0 || staging + kStaticSharedBytes <= backend.device().max_dynamic_shared;
    const auto verdicts = all_gather<char>(comm_, kernel && fits && enough_warps ? 1 : 0);
    if (!kernel || std::count(verdicts.begin(), verdicts.end(), 0) != 0) continue;
    if (staging != 0) backend.allow_dynamic_shared(*kernel);
    variant.kernel = *kernel;
    variant.phase = &phase;
    usable.push_back(variant);
    trials.push_back(trial({variant}));
  }
  const std::vector<double> times = stopwatch.measure(trials, passes, kContestReplays);
  std::vector<std::size_t> order(usable.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return times[a] < times[b]; });
  variants.clear();
  for (const std::size_t i : order) {
    if (comm_.rank() == 0) {
      detail::log_info(fmt::format("Floor: {} with {} warps and pieces of {} bytes takes {:.2f} us.", usable[i].name,
                                   usable[i].warps, usable[i].piece_bytes, times[i]));
    }
    if (variants.size() < kFinalists) variants.push_back(usable[i]);
  }
  return variants;
}

void Floor::choose(Stopwatch& stopwatch, Patterns& patterns, int passes) {
  std::vector<Variant> dispatches{{"copy_vector", 1, 0}, {"copy_bulk", 1, 0}};
  std::vector<Variant> combines{{"sum_vector", 1, 0}, {"sum_bulk", 1, 0}};
  if (comm_.backend() != "cpu") {
    dispatches = {{"spread_1", 8, 512, 0, 4},  {"spread_1", 32, 512},     {"spread_3", 32, 1536},
                  {"spread_3_once", 32, 1536}, {"spread_5", 32, 2560},    {"spread_15", 8, 7680},
                  {"copy_bulk", 2, 0, 7680},   {"copy_bulk", 28, 0, 7680}};
    combines = {{"sum_vector", 32, 3584}, {"sum_bulk", 13, 2048, 16384}, {"sum_bulk", 7, 3584, 28672}};
    if (fan_out_ <= 8) {
      combines.insert(
          combines.end(),
          {{"gather", 8, 512, 0, 2}, {"gather", 32, 512}, {"gather_once", 32, 512}, {"gather_one", 32, 512}});
    }
  }

  const Round& round = *rounds_[0];
  std::byte* rows = own_.data() + dispatch_.rows_offset;
  for (const int rank : served_) {
    patterns.fill(shared_rows(combine_, rank), Pattern::bf16, round.result_keys(rank));
    patterns.fill({rows, dispatch_.row_bytes, dispatch_.stride}, Pattern::bytes, round.sent_keys(rank));
    rows += round.tokens(rank) * dispatch_.stride;
  }
  dispatches = fastest(dispatches, dispatch_, stopwatch, passes);
  combines = fastest(combines, combine_, stopwatch, passes);

  // The phases share the cache, so the best pair need not be the two winners.
  std::vector<Trial> pairs;
  for (const Variant& dispatch : dispatches) {
    for (const Variant& combine : combines) pairs.push_back(trial({dispatch, combine}));
  }
  const std::vector<double> times = stopwatch.measure(pairs, passes, kContestReplays);
  const auto best = static_cast<std::size_t>(std::min_element(times.begin(), times.end()) - times.begin());
  best_dispatch_ = dispatches[best / combines.size()];
  best_combine_ = combines[best % combines.size()];
  verify(patterns);
}

void Floor::verify(Patterns& patterns) {
  const Round& round = *rounds_[0];
  RowArray sums(own_.data() + combine_.rows_offset, combine_.row_bytes, combine_.stride);
  for (const int rank : served_) patterns.poison(shared_rows(dispatch_, rank), round.received(rank).size());
  patterns.poison(sums, tokens_served(round));
  comm_.barrier();
  if (!served_.empty()) round_trip().queue(0);
  comm_.barrier();
  for (const int rank : served_) {
    patterns.check(shared_rows(dispatch_, rank), Pattern::bytes, round.received_keys(rank));
    patterns.check(sums, Pattern::bf16, round.summed_keys(rank), top_k_);
    sums.data = static_cast<std::byte*>(sums.data) + round.tokens(rank) * sums.stride;
  }
}

}  // namespace warpwire::bench
