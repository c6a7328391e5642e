// Which queues the HIP backend makes, and what it does where it gets none.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "amd/engine_rig.hpp"
#include "amd/pretended/violation.hpp"

namespace warpwire::test {
namespace {

using pretended::kGpus;

/// The engines check each packet's route themselves. This shows that every route was taken.
void exchange_and_print_links() {
  Communicator comm = connect_process();
  expect_all_to_all(comm);
  EXPECT_EQ(pretended::report_queues().size(), 2 * comm.size());
  for (const pretended::QueueReport& queue : pretended::report_queues()) {
    EXPECT_EQ(queue.packets.copies, 1);
    fmt::print("GPU {} to GPU {} on engine {}.\n", queue.gpu, queue.peer.value_or(-1), queue.engine);
  }
}

void expect_all_links(const std::string& printed, const std::set<int>& hidden = {}) {
  std::vector<std::string> links;
  for (int from = 0; from < kGpus; ++from) {
    for (int to = 0; to < kGpus; ++to) {
      if (from == to || hidden.contains(from) || hidden.contains(to)) continue;
      links.push_back(fmt::format("GPU {} to GPU {} on engine {}.", from, to, pretended::recommended_engine(from, to)));
    }
  }
  expect_mentions(printed, links);
}

class Visibility : public ::testing::TestWithParam<const char*> {
 protected:
  /// `list_of` gives a process's HIP_VISIBLE_DEVICES.
  static void expect_56_right_links(const std::function<std::vector<int>(int)>& list_of) {
    expect_all_links(in_processes(kGpus, {.arch = GetParam()}, [&](int process) {
      if (list_of) setenv("HIP_VISIBLE_DEVICES", fmt::format("{}", fmt::join(list_of(process), ",")).c_str(), 1);
      exchange_and_print_links();
    }));
  }
};

INSTANTIATE_TEST_SUITE_P(, Visibility, ::testing::Values("gfx942", "gfx1250"), name_of_arch);

TEST_P(Visibility, EachProcessSeesAllGpus) { expect_56_right_links({}); }

TEST_P(Visibility, EachProcessSeesOnlyItsOwnGpu) {
  expect_56_right_links([](int process) { return std::vector{process}; });
}

TEST_P(Visibility, EachProcessSeesTheGpusInAnotherOrder) {
  expect_56_right_links([](int process) {
    std::vector<int> list(kGpus);
    // A process takes the ordinal of its own number, which is then the (3 * process + 1)th GPU.
    for (int ordinal = 0; ordinal < kGpus; ++ordinal) list[ordinal] = (ordinal + 2 * process + 1) % kGpus;
    return list;
  });
}

TEST(Queues, NodesThatAContainerHidesShiftNoQueue) {
  const std::set<int> hidden{0, 2, 5};
  expect_all_links(in_processes(kGpus - 3, {.hidden_gpus = hidden}, [](int) { exchange_and_print_links(); }), hidden);
}

TEST(Queues, TheDoubleCatchesOneOnTheWrongEngine) {
  const Outcome outcome =
      try_in_processes(1, {.sysfs_swaps_engines = true}, [](int) { on_ranks(2, expect_all_to_all); }).front();
  EXPECT_EQ(outcome.status, pretended::kViolationStatus);
  expect_mentions(outcome.err, {"Violation in a queue on engine", "that link recommends engine"});
}

TEST(Queues, BeforeKernelInterface117TheDriverChoosesTheEngines) {
  in_processes(1, {.kfd_minor = 16}, [](int) {
    on_ranks(3, expect_all_to_all);
    EXPECT_EQ(pretended::packets_served().copies, 3 * 3 * 2);
    for (const pretended::QueueReport& queue : pretended::report_queues()) EXPECT_FALSE(queue.engine_was_named);
  });
}

TEST(Queues, AutoTakesThemWhereItCan) {
  in_processes(1, {}, [](int) {
    unsetenv("WARPWIRE_COPY_ENGINE");
    on_ranks(2, expect_all_to_all);
    EXPECT_EQ(pretended::packets_served().copies, 2 * 2 * 2);
    EXPECT_EQ(pretended::call_counts().stream_writes, 0);
  });
}

/// The parameter is how many a process gets, of the 4 that it needs.
class TooFewQueues : public ::testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(, TooFewQueues, ::testing::Values(0, 3), ::testing::PrintToStringParamName());

TEST_P(TooFewQueues, AutoUsesTheProxyAndLogsWhy) {
  const std::string printed = in_processes(2, {.most_queues = GetParam()}, [](int process) {
    setenv("WARPWIRE_COPY_ENGINE", "auto", 1);
    setenv("WARPWIRE_LOG", "info", 1);
    // The other rank keeps its queues, and the two must still understand each other's signals.
    if (process == 1) pretended::machine().most_queues = 4;
    Communicator comm = connect_process();
    expect_all_to_all(comm);
    EXPECT_EQ(pretended::packets_served().copies, process == 1 ? 4 : 0);
    EXPECT_EQ(pretended::call_counts().stream_writes != 0, process == 0);
  });
  expect_mentions(printed, {"proxy", "hsaKmtCreateQueueExt"});
}

TEST_P(TooFewQueues, SdmaIsRefusedWithTheReason) {
  in_processes(2, {.most_queues = GetParam()}, [](int) {
    expect_error<Unsupported>([] { connect_process(); }, {"WARPWIRE_COPY_ENGINE", "hsaKmtCreateQueueExt"});
  });
}

}  // namespace
}  // namespace warpwire::test
