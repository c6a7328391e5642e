// `warpwire bench moe`: checks the request, starts the ranks and prints rank 0's report.
#include <fmt/format.h>

#include <filesystem>

#include "base/system.hpp"
#include "bench/moe_bench.hpp"
#include "bootstrap/environment.hpp"
#include "commands.hpp"
#include "warpwire/spawn.hpp"

namespace warpwire::cli {
namespace {

constexpr int kDefaultRanks = 8;

/// How many ranks a launcher has started, if this process is to be one of them.
std::optional<int> launched_ranks(const BenchMoeCommand& command) {
  if (!detail::started_by_launcher()) return std::nullopt;
  const int size = detail::place_from_environment().size;
  const bool nodes_given = command.nodes == 1 || detail::setting("WARPWIRE_NODE");
  const bool same = !command.threads && nodes_given && command.ranks.value_or(size) == size;
  // A shell inside a job of one task is no rank.
  if (size == 1 && !(same && detail::setting("WARPWIRE_ID"))) return std::nullopt;
  if (same) return size;
  throw WrongCall(
      fmt::format("a launcher has started {} ranks already. Leave out --ranks, --nodes and --threads.", size));
}

}  // namespace

ExitStatus BenchMoeCommand::execute(std::vector<std::string> arguments) const {
  const std::optional<int> launched = launched_ranks(*this);
  const int size = launched.value_or(ranks.value_or(kDefaultRanks));
  bench::Config config;
  try {
    config = bench::resolve(request, size);
    detail::pretended_node(0, size, nodes);
  } catch (const InvalidArgument& error) {
    throw WrongCall(error.what());
  }

  ExitStatus status = kSuccess;
  const auto run_rank = [&](Communicator& comm) {
    const bench::Report report = bench::run_moe_benchmark(comm, config);
    if (comm.rank() != 0) return;
    fmt::print("{}", json ? bench::as_json(report) : bench::as_table(report));
    if (std::fflush(stdout) != 0) detail::throw_system_error("Writing the report");
    if (!report.verified()) status = kFailedRun;
  };
  if (threads) {
    // Threads that share a GPU each need a hardware queue.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    spawn(run_rank, size, {.backend = backend, .nodes = nodes});
  } else if (launched) {
    Communicator comm = Communicator::from_env({.backend = backend});
    run_rank(comm);
  } else {
    if (!request.routing_file.empty() && !std::filesystem::is_regular_file(request.routing_file)) {
      throw WrongCall(fmt::format("every rank reads {}, so it must be a regular file. Save it, or pass --threads.",
                                  request.routing_file));
    }
    arguments[0] = std::filesystem::read_symlink("/proc/self/exe");
    status = RunCommand{size, nodes, std::move(arguments)}.execute();
  }
  return status;
}

}  // namespace warpwire::cli
