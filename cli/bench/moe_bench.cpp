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

using Way = ExchangeRig::Way;

/// Another way to make a round, which a flag asks for.
struct ExtraWay {
  Way way;
  const char* title;
  const char* key;
};

std::vector<ExtraWay> extra_ways(const Request& request) {
  std::vector<ExtraWay> ways;
  if (request.halves) ways.push_back({Way::halves, "in halves us", "halves_us"});
  if (request.copy_in) ways.push_back({Way::copied_in, "copied in us", "copied_in_us"});
  if (request.quantize) ways.push_back({Way::quantized_apart, "quantise apart us", "quantized_apart_us"});
  return ways;
}

std::size_t most_keys(const Config& config, int ranks, int tokens) {
  const std::size_t row_bytes = config.result_bytes() + config.token_bytes() + config.shape.scale_bytes;
  return std::max(static_cast<std::size_t>(tokens) * ranks * config.shape.top_k,
                  Patterns::keys_for(tokens * row_bytes));
}

/// Checks and times the exchange at one token count.
class Measurement {
 public:
  Measurement(Communicator& comm, const Config& config, int tokens)
      : comm_(comm),
        config_(config),
        tokens_(tokens),
        rig_(comm, config, tokens),
        rounds_(make_rounds(config, comm.size(), tokens)),
        patterns_(comm, most_keys(config, comm.size(), tokens)),
        stopwatch_(comm) {}

  Result run(int blocks) {
    rig_.load(rounds_);
    for (std::size_t round = 0; round < rounds_.size(); ++round) check(round);

    show_progress(comm_, fmt::format("{} tokens: timing", tokens_));
    choose_sample();
    Result result = time_beside(prepare_floor(blocks));
    if (config_.request.tail) time_tail(result);
    check(rounds_.size() - 1);
    result.verified = on_all_ranks(comm_, right_ && patterns_.wrong_elements() == 0);
    return result;
  }

 private:
  void check(std::size_t round, Way way = Way::whole) { right_ &= rig_.run_checked(round, patterns_, way); }
  int sampled() const { return static_cast<int>(sample_.size()); }
  std::size_t round_of(int pass) const { return sample_[pass % sampled()]; }

  /// The rounds to time, with their routings, and the passes of a replay.
  void choose_sample() {
    const double one_pass_us = stopwatch_.measure({{[&](int) { rig_.combine(0, rig_.dispatch(0)); }}}, 1, 1)[0];
    const auto fitting = static_cast<int>(std::clamp<double>(kReplayUs / one_pass_us, 1, kMostPasses));
    sample_ = sample_rounds(rounds_.size(), std::max(fitting, kFewestSampledRounds));
    passes_ = std::max(1, fitting / sampled()) * sampled();
    for (const std::size_t round : sample_) routings_.push_back(rig_.dispatch(round).routing());
    comm_.barrier();
  }

  Trial prepare_floor(int blocks) {
    std::vector<const Round*> rounds;
    rounds.reserve(sample_.size());
    for (const std::size_t round : sample_) rounds.push_back(&rounds_[round]);
    if (comm_.nodes().size() > 1) {
      NetworkFloor& floor = network_floor_.emplace(comm_, config_, rounds);
      floor.verify(patterns_);
      return floor.round_trip();
    }
    Floor& floor = floor_.emplace(comm_, config_, rounds, blocks);
    floor.choose(stopwatch_, patterns_, passes_ == kMostPasses ? passes_ : std::max(sampled(), passes_ / 3));
    return floor.round_trip();
  }

  Trial dispatch(Way way) {
    return {[this, way](int pass) { rig_.dispatch(round_of(pass), way); }};
  }
  Trial combine() {
    return {[this](int pass) { rig_.combine(round_of(pass), routings_[pass % sampled()]); }};
  }
  Trial round_trip(Way way) {
    return {[this, way](int pass) { rig_.combine(round_of(pass), rig_.dispatch(round_of(pass), way), way); }};
  }

  Result time_beside(const Trial& floor) {
    const std::vector<ExtraWay> extras = extra_ways(config_.request);
    std::vector<Trial> trials{dispatch(Way::whole), combine(), round_trip(Way::whole), floor};
    std::size_t next_extra = trials.size();
    for (const ExtraWay& extra : extras) {
      check(0, extra.way);
      trials.push_back(extra.way == Way::quantized_apart ? dispatch(extra.way) : round_trip(extra.way));
    }
    const std::vector<double> times =
        stopwatch_.measure(trials, passes_, comm_.backend() == "cpu" ? kCpuReplays : kGpuReplays);

    Result result{tokens_, rounds_.size(), 0, times[0], times[1], times[2], times[3]};
    for (const Round& round : rounds_) result.rows += round.rows();
    for (const ExtraWay& extra : extras) {
      result.asked_for.push_back({extra.title, extra.key, times[next_extra++]});
      check(0, extra.way);
    }
    return result;
  }

  void time_tail(Result& result) {
    std::vector<double> singles = stopwatch_.time_each(round_trip(Way::whole), passes_, kTailSamples);
    std::ranges::sort(singles);
    result.asked_for.push_back({"alone: median us", "single_median_us", median(singles)});
    result.asked_for.push_back({"alone: 99% us", "single_p99_us", singles[singles.size() * 99 / 100]});
  }

  Communicator& comm_;
  const Config& config_;
  int tokens_;
  ExchangeRig rig_;  // First, so that a size that does not fit is refused before any work.
  const std::vector<Round> rounds_;
  Patterns patterns_;
  Stopwatch stopwatch_;
  bool right_ = true;
  std::vector<std::size_t> sample_;
  int passes_ = 0;
  std::vector<Routing> routings_;
  std::optional<Floor> floor_;
  std::optional<NetworkFloor> network_floor_;
};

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
  for (const int tokens : sizes) {
    show_progress(comm, fmt::format("{} tokens: checking", tokens));
    report.results.push_back(Measurement(comm, run, tokens).run(blocks));
    show_progress(comm, "");
  }
  return report;
}

}  // namespace warpwire::bench
