#include "bench/moe_bench.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include "bench/exchange_rig.hpp"
#include "bench/floor.hpp"
#include "bench/network_floor.hpp"

namespace warpwire::bench {
namespace {

constexpr int kGpuReplays = 11;
// A CPU is seldom left alone.
constexpr int kCpuReplays = 21;
// A replay holds this many passes, or as many as fit in this time.
constexpr int kMostPasses = 100;
constexpr double kReplayUs = 15'000;
constexpr int kTailSamples = 1000;
constexpr int kFewestSampledRounds = 8;

void show_progress(const Communicator& comm, const std::string& text) {
  if (comm.rank() == 0 && isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K{}", text);
}

/// Gives each CPU rank cores of its own, as `mpirun --bind-to` would. Otherwise ranks that wake each other end up on
/// one core for a while, and that is what gets measured.
void bind_to_cores(const Communicator& comm) {
  const detail::Membership& membership = detail::state_of(comm)->membership();
  const auto me = membership.members.begin() + comm.rank();
  const auto place =
      std::count_if(membership.members.begin(), me, [&](const auto& other) { return other.competes_with(*me); });
  cpu_set_t allowed;
  if (comm.backend() != "cpu" || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  const int each = CPU_COUNT(&allowed) / membership.crowding.on_device;
  if (each == 0) return;
  cpu_set_t own;
  CPU_ZERO(&own);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && seen++ / each == place) CPU_SET(core, &own);
  }
  sched_setaffinity(0, sizeof own, &own);
}

/// At most `most` of `count` rounds, evenly spread, starting with the first.
std::vector<std::size_t> sample_rounds(std::size_t count, std::size_t most) {
  std::vector<std::size_t> sample(std::min(count, most));
  for (std::size_t i = 0; i < sample.size(); ++i) sample[i] = i * count / sample.size();
  return sample;
}

Result measure(Communicator& comm, const Config& config, int tokens, int blocks) {
  show_progress(comm, fmt::format("{} tokens: checking", tokens));
  // The exchange comes first, so that a size that does not fit is refused before any work.
  ExchangeRig rig(comm, config, tokens);
  const std::vector<Round> rounds = make_rounds(config, comm.size(), tokens);
  Patterns patterns(
      comm,
      std::max(static_cast<std::size_t>(tokens) * comm.size() * config.shape.top_k,
               Patterns::keys_for(tokens * (config.result_bytes() + config.token_bytes() + config.shape.scale_bytes))));
  Stopwatch stopwatch(comm);
  rig.load(rounds);
  bool right = true;
  std::int64_t rows = 0;
  for (std::size_t round = 0; round < rounds.size(); ++round) {
    right &= rig.run_checked(round, patterns);
    rows += rounds[round].rows();
  }

  show_progress(comm, fmt::format("{} tokens: timing", tokens));
  const double one_pass_us = stopwatch.measure({{[&](int) { rig.combine(0, rig.dispatch(0)); }}}, 1, 1)[0];
  int passes = static_cast<int>(std::clamp<double>(kReplayUs / one_pass_us, 1, kMostPasses));
  const std::vector<std::size_t> sample = sample_rounds(rounds.size(), std::max(passes, kFewestSampledRounds));
  const auto sampled = static_cast<int>(sample.size());
  passes = std::max(1, passes / sampled) * sampled;
  std::vector<const Round*> sampled_rounds;
  std::vector<Routing> routings;
  for (const std::size_t round : sample) {
    sampled_rounds.push_back(&rounds[round]);
    routings.push_back(rig.dispatch(round).routing());
  }
  comm.barrier();

  std::optional<Floor> floor;
  std::optional<NetworkFloor> network_floor;
  if (comm.nodes().size() > 1) {
    network_floor.emplace(comm, config, sampled_rounds).verify(patterns);
  } else {
    floor.emplace(comm, config, sampled_rounds, blocks)
        .choose(stopwatch, patterns, passes == kMostPasses ? passes : std::max(sampled, passes / 3));
  }
  using Way = ExchangeRig::Way;
  const auto dispatch = [&](Way way) {
    return Trial{[&, way](int pass) { rig.dispatch(sample[pass % sampled], way); }};
  };
  const auto round_trip = [&](Way way) {
    return Trial{
        [&, way](int pass) { rig.combine(sample[pass % sampled], rig.dispatch(sample[pass % sampled], way), way); }};
  };
  std::vector<Trial> trials{dispatch(Way::whole),
                            {[&](int pass) { rig.combine(sample[pass % sampled], routings[pass % sampled]); }},
                            round_trip(Way::whole),
                            floor ? floor->round_trip() : network_floor.value().round_trip()};
  struct Variant {
    bool wanted;
    Way way;
    Figure figure;
  };
  const Request& request = config.request;
  std::vector<Variant> variants{
      {request.halves, Way::halves, {"in halves us", "halves_us", 0}},
      {request.copy_in, Way::copied_in, {"copied in us", "copied_in_us", 0}},
      {request.quantize, Way::quantized_apart, {"quantise apart us", "quantized_apart_us", 0}}};
  std::erase_if(variants, [](const Variant& variant) { return !variant.wanted; });
  for (const Variant& variant : variants) {
    right &= rig.run_checked(0, patterns, variant.way);
    trials.push_back(variant.way == Way::quantized_apart ? dispatch(variant.way) : round_trip(variant.way));
  }
  const std::vector<double> times =
      stopwatch.measure(trials, passes, comm.backend() == "cpu" ? kCpuReplays : kGpuReplays);

  Result result{tokens, rounds.size(), rows, times[0], times[1], times[2], times[3]};
  for (const Variant& variant : variants) {
    result.asked_for.push_back({variant.figure.title, variant.figure.key, times[4 + result.asked_for.size()]});
    right &= rig.run_checked(0, patterns, variant.way);
  }
  if (request.tail) {
    std::vector<double> singles = stopwatch.time_each(round_trip(Way::whole), passes, kTailSamples);
    std::ranges::sort(singles);
    result.asked_for.push_back({"alone: median us", "single_median_us", median(singles)});
    result.asked_for.push_back({"alone: 99% us", "single_p99_us", singles[singles.size() * 99 / 100]});
  }
  right &= rig.run_checked(rounds.size() - 1, patterns);
  result.verified = on_all_ranks(comm, right && patterns.wrong_elements() == 0);
  show_progress(comm, "");
  return result;
}

}  // namespace

Report run_moe_benchmark(Communicator& comm, const Config& config) {
  const detail::CommState& state = *detail::state_of(comm);
  const int blocks = std::min(config.shape.blocks.value_or(state.block_share()), state.block_share());
  // The default would leave room on a shared GPU for other kernels, and there are none.
  Config run = config;
  run.shape.blocks = blocks;
  const auto& members = state.membership().members;
  Report report{.config = config,
                .setting = Setting::of(comm),
                .nodes = static_cast<int>(comm.nodes().size()),
                .threads = comm.size() > 1 && members.front().process == members.back().process,
                .blocks = blocks,
                .results = {}};
  bind_to_cores(comm);
  std::vector<int> sizes = config.request.tokens;
  if (sizes.empty()) sizes = comm.backend() == "cpu" ? std::vector{1, 16, 128} : std::vector{1, 16, 128, 1024, 4096};
  for (const int tokens : sizes) report.results.push_back(measure(comm, run, tokens, blocks));
  return report;
}

}  // namespace warpwire::bench
