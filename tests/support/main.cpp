// --target=NAME  what to run on: see target.hpp
// --slow         for runs under a checker
// --rank-per-process  see target.hpp
// --nodes=N      deals the ranks of each test into so many pretended nodes, in runs that may differ by one
// --nodes-in-turn=N   the same, but rank by rank. With --rank-per-process the nodes may be real
// --links=A+B    the two interfaces of the test of the fence
// --dead-link=A  an interface that drops all packets
// --shuffled     see target.hpp
// --by-proxy     see target.hpp
// --routing=FILE a router log to replay
// --soak=N       the rounds of the soak test
// --optional     exit with 77, for "skipped", if the target is missing; otherwise that is a failure
#include <gtest/gtest.h>

#include "base/libraries.hpp"
#include "support/target.hpp"

int main(int argc, char** argv) {
  using warpwire::test::under_test;
  constexpr int kSkipped = 77;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("GPU_MAX_HW_QUEUES", "32", 0);
  setenv("WARPWIRE_INTERFACE", "lo", 0);
  setenv("WARPWIRE_CACHE", (warpwire::detail::own_library_folder() / "../cache").c_str(), 0);
  ::testing::InitGoogleTest(&argc, argv);
  bool optional = false;
  for (const std::string_view argument : std::span(argv + 1, argv + argc)) {
    if (argument.starts_with("--target=")) {
      under_test().name = argument.substr(argument.find('=') + 1);
    } else if (argument.starts_with("--soak=")) {
      under_test().soak_rounds = std::stoi(std::string(argument.substr(argument.find('=') + 1)));
    } else if (argument.starts_with("--routing=")) {
      under_test().routing_log = argument.substr(argument.find('=') + 1);
    } else if (argument.starts_with("--nodes=") || argument.starts_with("--nodes-in-turn=")) {
      const int nodes = std::stoi(std::string(argument.substr(argument.find('=') + 1)));
      under_test().spans_nodes = true;
      under_test().node_of = [nodes, in_runs = argument.starts_with("--nodes=")](int rank, int size) {
        return in_runs ? rank * std::min(nodes, size) / size : rank % nodes;
      };
    } else if (argument.starts_with("--links=")) {
      under_test().links = argument.substr(argument.find('=') + 1);
    } else if (argument.starts_with("--dead-link=")) {
      under_test().dead_link = argument.substr(argument.find('=') + 1);
    } else if (argument == "--shuffled") {
      under_test().shuffled = true;
    } else if (argument == "--by-proxy") {
      under_test().by_proxy = true;
    } else if (argument == "--slow") {
      under_test().slow = true;
    } else if (argument == "--rank-per-process") {
      under_test().rank_per_process = true;
    } else if (argument == "--optional") {
      optional = true;
    } else {
      std::cerr << "Unknown argument: " << argument << '\n';
      return 2;
    }
  }
  if (under_test().is_gfx() && warpwire::test::start_gfx_target != nullptr) warpwire::test::start_gfx_target();
  try {
    under_test().make_backend({});
  } catch (const warpwire::Error& error) {
    std::cout << "The target " << under_test().name << " is missing: " << error.what() << '\n';
    return optional && dynamic_cast<const warpwire::Unsupported*>(&error) != nullptr ? kSkipped : 1;
  }
  const int status = RUN_ALL_TESTS();
  return ::testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : status;
}
