// `warpwire bench`: checks the request, starts the ranks and prints rank 0's report.
#include <fmt/format.h>

#include <filesystem>

#include "base/system.hpp"
#include "bench/moe_bench.hpp"
#include "bootstrap/environment.hpp"
#include "commands.hpp"
#include "warpwire/spawn.hpp"

namespace warpwire::cli {
namespace {

/// The ranks of one benchmark.
class BenchJob {
 public:
  BenchJob(const BenchFlags& flags, int default_size)
      : flags_(flags), launched_(launched_ranks()), size_(launched_.value_or(flags.ranks.value_or(default_size))) {
    if (size_ < 1 || size_ > kMaxRanks) throw WrongCall(fmt::format("ranks={} is not in [1, {}].", size_, kMaxRanks));
    checking([&] { detail::pretended_node(0, size_, flags.nodes); });
  }

  int size() const { return size_; }
  bool starts_processes() const { return !flags_.threads && !launched_; }

  /// `measure(comm)` gives a report.
  template <class Measure>
  ExitStatus run(std::vector<std::string> arguments, Path path, const Measure& measure) const {
    if (starts_processes()) {
      arguments[0] = std::filesystem::read_symlink("/proc/self/exe");
      return RunCommand{size_, flags_.nodes, std::move(arguments)}.execute();
    }
    ExitStatus status = kSuccess;
    const auto run_rank = [&](Communicator& comm) {
      const auto report = measure(comm);
      if (comm.rank() != 0) return;
      fmt::print("{}", flags_.json ? bench::as_json(report) : bench::as_table(report));
      if (std::fflush(stdout) != 0) detail::throw_system_error("Writing the report");
      if (!report.verified()) status = kFailedRun;
    };
    NetworkOptions network;
    if (path == Path::network && !detail::setting("WARPWIRE_CONNECTIONS")) network.connections = Connections::all;
    if (flags_.threads) {
      // Threads that share a GPU each need a hardware queue.
      setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
      spawn(run_rank, size_, {.backend = flags_.backend, .nodes = flags_.nodes, .network = network});
    } else {
      Communicator comm = Communicator::from_env({.backend = flags_.backend, .network = network});
      run_rank(comm);
    }
    return status;
  }

 private:
  /// How many ranks a launcher has started, if this process is to be one of them.
  std::optional<int> launched_ranks() const {
    if (!detail::started_by_launcher()) return std::nullopt;
    const int size = detail::place_from_environment().size;
    const bool nodes_given = flags_.nodes == 1 || detail::setting("WARPWIRE_NODE");
    const bool same = !flags_.threads && nodes_given && flags_.ranks.value_or(size) == size;
    // A shell inside a job of one task is no rank.
    if (size == 1 && !(same && detail::setting("WARPWIRE_ID"))) return std::nullopt;
    if (same) return size;
    throw WrongCall(
        fmt::format("a launcher has started {} ranks already. Leave out --ranks, --nodes and --threads.", size));
  }

  const BenchFlags& flags_;
  std::optional<int> launched_;
  int size_;
};

void check_sizes(const bench::Sweep& sweep) {
  if (sweep.min_bytes <= sweep.max_bytes) return;
  throw WrongCall(fmt::format("--min-bytes is {}, but --max-bytes is only {}.", sweep.min_bytes, sweep.max_bytes));
}

}  // namespace

ExitStatus BenchMoeCommand::execute(std::vector<std::string> arguments) const {
  const BenchJob job(flags, 8);
  bench::Config config;
  checking([&] { config = bench::resolve(request, job.size()); });
  if (job.starts_processes() && !request.routing_file.empty() &&
      !std::filesystem::is_regular_file(request.routing_file)) {
    throw WrongCall(fmt::format("every rank reads {}, so it must be a regular file. Save it, or pass --threads.",
                                request.routing_file));
  }
  return job.run(std::move(arguments), Path::automatic,
                 [&](Communicator& comm) { return bench::run_moe_benchmark(comm, config); });
}

ExitStatus BenchChannelCommand::execute(std::vector<std::string> arguments) const {
  const bool is_barrier = request.manner.primitive == bench::Primitive::barrier;
  const BenchJob job(flags, is_barrier ? 8 : 2);
  if (!is_barrier && job.size() < 2) throw WrongCall("transfers need at least 2 ranks, but there is 1.");
  check_sizes(request.sweep);
  return job.run(std::move(arguments), request.manner.path,
                 [&](Communicator& comm) { return bench::run_channel_benchmark(comm, request); });
}

ExitStatus BenchCollectiveCommand::execute(std::vector<std::string> arguments) const {
  const BenchJob job(flags, 8);
  check_sizes(request.sweep);
  checking([&] { request.sizes(job.size()); });
  if (sums(request.kind) && request.path == Path::copy_engine) {
    throw WrongCall(fmt::format("copy engines cannot sum, so {} takes no --path copy_engine.", name_of(request.kind)));
  }
  return job.run(std::move(arguments), request.path,
                 [&](Communicator& comm) { return bench::run_collective_benchmark(comm, request); });
}

}  // namespace warpwire::cli
