#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/channel_bench.hpp"
#include "bench/collective_bench.hpp"
#include "bench/config.hpp"
#include "warpwire/error.hpp"

namespace warpwire::cli {

enum ExitStatus { kSuccess = 0, kFailedRun = 1, kWrongCall = 2 };

/// The command line, or a file that it names, is at fault.
struct WrongCall : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// For a step whose InvalidArgument is the command line's fault.
void checking(const auto& step) {
  try {
    step();
  } catch (const InvalidArgument& error) {
    throw WrongCall(error.what());
  }
}

struct RunCommand {
  int ranks = 0;
  int nodes = 1;
  std::vector<std::string> command;

  ExitStatus execute() const;
};

struct DoctorCommand {
  bool json = false;
  std::optional<std::string> sysfs_root;

  /// Only a path that was tried and failed makes it a failed run.
  ExitStatus execute() const;
};

/// What every benchmark takes.
struct BenchFlags {
  std::string backend = "auto";
  std::optional<int> ranks;
  int nodes = 1;
  bool threads = false;
  bool json = false;
};

struct BenchMoeCommand {
  BenchFlags flags;
  bench::Request request;

  /// `arguments` is the program's own command line, with which it starts its ranks.
  ExitStatus execute(std::vector<std::string> arguments) const;
};

struct BenchChannelCommand {
  BenchFlags flags;
  bench::ChannelRequest request;

  ExitStatus execute(std::vector<std::string> arguments) const;
};

struct BenchCollectiveCommand {
  BenchFlags flags;
  bench::CollectiveRequest request;

  ExitStatus execute(std::vector<std::string> arguments) const;
};

}  // namespace warpwire::cli
