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
      served_(ranks_served(comm)),
      blocks_(blocks_per_rank * static_cast<int>(served_.size())) {
  // A dispatched row is the token, its scales, and 8 bytes for each of its slots.
  dispatch_.row_bytes = fan_out_.row_bytes = round_up(
      config.token_bytes() + config.shape.scale_bytes + std::size_t{8} * (config.by_expert() ? 1 : top_k_), 16);
  dispatch_.fan_out = std::min(top_k_, comm.size());
  fan_out_.fan_out = std::max(1, top_k_ - 1);
  combine_.fan_out = config.by_expert() ? top_k_ : dispatch_.fan_out;
  phases_ = config.by_expert() ? std::vector{&dispatch_, &fan_out_, &combine_} : std::vector{&dispatch_, &combine_};
  combine_.row_bytes = round_up(config.result_bytes(), 16);
  std::vector<std::size_t> most_rows(comm.size(), 1);
  for (const Round* round : rounds_) {
    for (int rank = 0; rank < comm.size(); ++rank)
      most_rows[rank] = std::max(most_rows[rank], round->received(rank).size());
  }

  // Where one rank serves all, a phase's arrays lie end to end, since at small sizes each further page costs time.
  const bool in_window = std::cmp_not_equal(all_gather(comm, served_.size())[0], comm.size());
  std::size_t own_bytes = 0;
  std::size_t window_bytes = 0;
  const auto take = [](std::size_t& used, std::size_t bytes) {
    return std::exchange(used, used + round_up(bytes, kLineBytes));
  };
  for (Phase* phase : phases_) {
    for (const Round* round : rounds_) phase->counts.push_back(moves_of(*phase, *round).size());
    phase->most = std::ranges::max(phase->counts);
    phase->stride = round_up(phase->row_bytes, kLineBytes);
    phase->places_offset = take(own_bytes, rounds_.size() * phase->most * phase->fan_out * sizeof(std::uint32_t));
    if (phase == &fan_out_) {
      phase->sources_offset = take(own_bytes, rounds_.size() * phase->most * sizeof(std::uint32_t));
      phase->shared_offsets = dispatch_.shared_offsets;
      continue;
    }
    phase->rows_offset = take(own_bytes, phase->most * phase->stride);
    const std::size_t window_offset = take(window_bytes, std::ranges::max(most_rows) * phase->stride);
    for (const std::size_t rows : most_rows) {
      phase->shared_offsets.push_back(in_window ? window_offset : take(own_bytes, rows * phase->stride));
    }
  }
  own_ = comm.allocate_local(served_.empty() ? 0 : own_bytes);
  if (in_window) window_ = comm.allocate(window_bytes);
  shared_base_ = in_window ? window_->handle().base : own_.data();
  for (Phase* phase : phases_) {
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

std::vector<Floor::Move> Floor::moves_of(const Phase& phase, const Round& round) const {
  std::vector<Move> moves;
  for (int rank = 0; rank < comm_.size(); ++rank) {
    const auto serves = [&](int other) { return std::ranges::count(served_, other) != 0; };
    for (int index = 0; index < round.tokens(rank); ++index) {
      const std::vector<Place>& places = round.places({rank, index});
      const auto those = [&](auto wanted) {
        std::vector<Place> some;
        std::ranges::copy_if(places, std::back_inserter(some), wanted);
        return some;
      };
      if (&phase != &fan_out_) {
        if (serves(rank)) moves.push_back({{}, those([&](Place place) { return place.leads || &phase == &combine_; })});
        continue;
      }
      for (const Place lead : those([&](Place place) { return place.leads && serves(place.rank); })) {
        const Move move{lead, those([&](Place place) { return !place.leads && place.rank == lead.rank; })};
        if (!move.places.empty()) moves.push_back(move);
      }
    }
  }
  return moves;
}

void Floor::upload_places(const Phase& phase) {
  const auto line_of = [&](Place place) {
    const std::size_t line = (phase.shared_offsets[place.rank] + place.row * phase.stride) / kLineBytes;
    if (line >= kNoPlace) throw InvalidArgument("The floor cannot address more than 512 GiB. Lower --tokens.");
    return static_cast<std::uint32_t>(line);
  };
  std::vector<std::uint32_t> sources(rounds_.size() * phase.most);
  std::vector<std::uint32_t> places(sources.size() * phase.fan_out, kNoPlace);
  for (std::size_t i = 0; i < rounds_.size(); ++i) {
    std::size_t row = i * phase.most;
    for (const Move& move : moves_of(phase, *rounds_[i])) {
      sources[row] = line_of(move.source);
      std::ranges::transform(move.places, &places[row++ * phase.fan_out], line_of);
    }
  }
  comm_.copy(own_.data() + phase.places_offset, places.data(), places.size() * sizeof places[0]);
  if (&phase == &fan_out_)
    comm_.copy(own_.data() + phase.sources_offset, sources.data(), sources.size() * sizeof sources[0]);
}

RowArray Floor::shared_rows(const Phase& phase, int rank) const {
  return {shared_base_ + phase.shared_offsets[rank], phase.row_bytes, phase.stride};
}

void Floor::launch(const Variant& variant, std::size_t round) const {
  const Phase& phase = *variant.phase;
  if (&phase == &fan_out_ && phase.counts[round] == 0) return;
  const auto row_bytes = static_cast<std::uint32_t>(phase.row_bytes);
  const std::uint32_t piece_bytes = variant.piece_bytes != 0 ? variant.piece_bytes : row_bytes;
  const std::uint32_t pieces = detail::divide_up(row_bytes, piece_bytes);
  const int blocks = std::max(1, blocks_ / variant.fewer_blocks);
  const FloorArguments arguments{
      .window = shared_base_,
      .places = reinterpret_cast<const std::uint32_t*>(own_.data() + phase.places_offset) +
                round * phase.most * phase.fan_out,
      .rows = own_.data() + phase.rows_offset,
      .sources = &phase != &fan_out_
                     ? nullptr
                     : reinterpret_cast<const std::uint32_t*>(own_.data() + phase.sources_offset) + round * phase.most,
      .row_stride = static_cast<std::uint32_t>(phase.stride),
      .row_bytes = row_bytes,
      .fan_out = static_cast<std::uint32_t>(phase.fan_out),
      .items = static_cast<std::uint32_t>(phase.counts[round] * pieces),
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
    if (!on_all_ranks(comm_, kernel && fits && enough_warps) || !kernel) continue;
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
    if (combine_.fan_out <= 8) {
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

  // The phases share the cache, so the best set need not be that of their winners.
  std::vector<std::vector<Variant>> sets(1);
  for (const Phase* phase : phases_) {
    std::vector<std::vector<Variant>> longer;
    for (const Variant& finalist : fastest(phase == &combine_ ? combines : dispatches, *phase, stopwatch, passes)) {
      for (const std::vector<Variant>& set : sets) longer.emplace_back(set).push_back(finalist);
    }
    sets = longer;
  }
  std::vector<Trial> trials;
  trials.reserve(sets.size());
  for (const std::vector<Variant>& set : sets) trials.push_back(trial(set));
  const std::vector<double> times = stopwatch.measure(trials, passes, kContestReplays);
  best_ = sets[std::ranges::min_element(times) - times.begin()];
  verify(patterns);
}

void Floor::verify(Patterns& patterns) {
  const Round& round = *rounds_[0];
  RowArray sums(own_.data() + combine_.rows_offset, combine_.row_bytes, combine_.stride);
  for (const int rank : served_) patterns.poison(shared_rows(dispatch_, rank), round.received(rank).size());
  patterns.poison(sums, tokens_served(round));
  comm_.barrier();
  for (const Variant& variant : best_) {
    if (!served_.empty()) launch(variant, 0);
    comm_.barrier();
  }
  for (const int rank : served_) {
    patterns.check(shared_rows(dispatch_, rank), Pattern::bytes, round.received_keys(rank));
    patterns.check(sums, Pattern::bf16, round.summed_keys(rank, comm_.nodes()), top_k_);
    sums.data = static_cast<std::byte*>(sums.data) + round.tokens(rank) * sums.stride;
  }
}

}  // namespace warpwire::bench
