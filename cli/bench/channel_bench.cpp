#include "bench/channel_bench.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "bench/patterns.hpp"
#include "bench/stopwatch.hpp"
#include "bench_program.hpp"

namespace warpwire::bench {
namespace {

constexpr int kRepeats = 5;

/// A kernel's grid and signal slots, and what it has added to them so far.
struct Grid {
  int blocks;
  int first_slot;
  std::uint64_t signals = 0;
};

class ChannelRig {
 public:
  ChannelRig(Communicator& comm, const ChannelRequest& request, int blocks)
      : comm_(comm),
        request_(request),
        patterns_(comm, Patterns::keys_for(request.sweep.max_bytes)),
        source_(comm.allocate(request.sweep.max_bytes)),
        destination_(comm.allocate(request.sweep.max_bytes)),
        spans_(comm.allocate_local(blocks * sizeof(Span))),
        wide_{blocks, 1} {}

  ChannelResult measure_transfers(std::size_t bytes) {
    const Manner& manner = request_.manner;
    const int iterations = request_.sweep.iterations.value_or(std::clamp<std::size_t>((64 << 20) / bytes, 8, 200));
    const bool answered = manner.primitive == Primitive::put && manner.by_signal;
    const std::uint64_t wrong_before = patterns_.wrong_elements();
    const double round_us =
        checked(bytes, [&] { return median_us(narrow_, bytes, 1, request_.sweep.warm_up, iterations); });
    const int batch = std::max(iterations, 2);
    const double batch_us = checked(bytes, [&] { return median_us(wide_, bytes, batch, 1, 1); });
    return {bytes, answered ? round_us / 2 : round_us, static_cast<double>(bytes) * batch / batch_us / 1e3,
            on_all_ranks(comm_, patterns_.wrong_elements() == wrong_before)};
  }

  ChannelResult measure_barrier() {
    const double us = median_us(narrow_, 0, 1, request_.sweep.warm_up, request_.sweep.iterations.value_or(1000));
    return {0, us, 0, on_all_ranks(comm_, barrier_waits_for_each_rank())};
  }

 private:
  detail::KernelEntry kernel_for(int batch) const {
    const Manner& manner = request_.manner;
    const bool is_volley =
        manner.primitive == Primitive::put && manner.by_signal && batch == 1 && manner.parts == 1 && !manner.one_commit;
    const std::string loop = manner.primitive == Primitive::barrier ? "barriers" : (is_volley ? "volleys" : "batches");
    const char* callers =
        manner.callers == Callers::thread ? "thread" : (manner.callers == Callers::warp ? "warp" : "block");
    return load_required(backend_of(comm_), detail::bench_program(), (loop + "_by_" + callers).c_str());
  }

  bool takes_part() const {
    const Manner& manner = request_.manner;
    if (manner.primitive == Primitive::barrier || comm_.rank() == 0) return true;
    return comm_.rank() == 1 && manner.primitive == Primitive::put && manner.by_signal;
  }

  void launch(Grid& grid, std::size_t bytes, int batch, int warm_up, int rounds) {
    const std::size_t pieces = static_cast<std::size_t>(grid.blocks) * request_.manner.parts;
    const ChannelArguments arguments{.comm = comm_.handle(),
                                     .source = source_.handle(),
                                     .destination = destination_.handle(),
                                     .manner = request_.manner,
                                     .bytes = bytes,
                                     .piece_bytes = detail::round_up(detail::divide_up(bytes, pieces), 16),
                                     .batch = batch,
                                     .warm_up_rounds = warm_up,
                                     .rounds = rounds,
                                     .first_slot = grid.first_slot,
                                     .signals_so_far = grid.signals,
                                     .spans = spans_.data<Span>()};
    grid.signals += warm_up + rounds;
    // A small block syncs sooner.
    const auto warps =
        request_.manner.callers != Callers::block
            ? 1
            : std::clamp<std::size_t>(bytes / grid.blocks / 512, 1, backend_of(comm_).device().max_warps);
    if (takes_part())
      backend_of(comm_).launch_with(kernel_for(batch), {grid.blocks, static_cast<int>(warps)}, arguments,
                                    comm_.stream());
  }

  /// Of a round, on this rank.
  double median_us(Grid& grid, std::size_t bytes, int batch, int warm_up, int rounds) {
    std::vector<double> samples;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      comm_.barrier();
      launch(grid, bytes, batch, warm_up, rounds);
      const auto spans = download<Span>(comm_, spans_.data(), grid.blocks);
      const std::uint64_t ns =
          std::ranges::max(spans, {}, &Span::end_ns).end_ns - std::ranges::min(spans, {}, &Span::start_ns).start_ns;
      samples.push_back(static_cast<double>(std::max<std::uint64_t>(ns, 1)) / 1e3 / rounds);
    }
    comm_.barrier();
    return median(samples);
  }

  /// Runs it on new data into a poisoned destination, and compares every byte there.
  double checked(std::size_t bytes, const std::function<double()>& run) {
    const int receiver = request_.manner.primitive == Primitive::put ? 1 : 0;
    const auto key_of = [check = ++checks_](int rank) { return scramble((check << 16) + rank); };
    patterns_.fill_span(source_.view().data(), bytes, Pattern::bytes, key_of(comm_.rank()));
    patterns_.fill_span(destination_.view().data(), bytes, Pattern::poison, 0);
    const double us = run();
    if (comm_.rank() == receiver)
      patterns_.check_span(destination_.view().data(), bytes, Pattern::bytes, {key_of(1 - receiver)});
    return us;
  }

  /// Each rank in turn comes late, having written a byte that all then read.
  bool barrier_waits_for_each_rank() {
    bool right = true;
    for (int late = 0; late < comm_.size(); ++late) {
      const char mark = 1;
      if (comm_.rank() == late) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
        comm_.copy(source_.view().data(), &mark, 1);
      }
      launch(narrow_, 0, 1, 0, 1);
      comm_.get(source_, late, destination_.view().data(), 1);
      right &= download<char>(comm_, destination_.view().data(), 1)[0] == mark;
    }
    return right;
  }

  Communicator& comm_;
  const ChannelRequest& request_;
  Patterns patterns_;
  Window source_;
  Window destination_;
  View spans_;
  Grid narrow_{1, 0};
  Grid wide_;
  std::uint32_t checks_ = 0;
};

}  // namespace

bool ChannelReport::verified() const { return std::ranges::all_of(results, &ChannelResult::verified); }

ChannelReport run_channel_benchmark(Communicator& comm, ChannelRequest request) {
  const detail::CommState& state = *detail::state_of(comm);
  if (Path& path = request.manner.path; path == Path::automatic)
    path = state.membership().share_node(0, std::min(1, comm.size() - 1)) ? Path::direct : Path::network;
  const int most_blocks = std::min(state.block_share(), kMostTransferBlocks);
  // Ranks may have different shares, and each block needs a partner.
  const int wanted = request.blocks.value_or(request.manner.path == Path::direct ? most_blocks : 1);
  const int blocks = std::ranges::min(all_gather(comm, std::min(wanted, most_blocks)));
  ChannelReport report{request.manner, Setting::of(comm), blocks, {}};
  ChannelRig rig(comm, request, blocks);
  if (request.manner.primitive == Primitive::barrier) {
    report.results.push_back(rig.measure_barrier());
    return report;
  }
  for (const std::size_t bytes : request.sweep.sizes()) report.results.push_back(rig.measure_transfers(bytes));
  return report;
}

}  // namespace warpwire::bench
