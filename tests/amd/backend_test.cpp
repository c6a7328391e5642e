// What the HIP backend does differently by runtime, architecture and setting.
#include "amd/engine_rig.hpp"
#include "net/transport.hpp"
#include "net/ucx_library.hpp"

namespace warpwire::test {
namespace {

struct TeardownCase {
  std::string arch;
  std::string setting;  ///< WARPWIRE_FREE_ADDRESSES.
  bool frees;
};

std::ostream& operator<<(std::ostream& out, const TeardownCase& it) {
  return out << it.arch << '_' << (it.setting.empty() ? "unset" : it.setting);
}

class Teardown : public ::testing::TestWithParam<TeardownCase> {};

INSTANTIATE_TEST_SUITE_P(, Teardown,
                         ::testing::ValuesIn(std::vector<TeardownCase>{{"gfx942", "", true},
                                                                       {"gfx942", "0", false},
                                                                       {"gfx942", "1", true},
                                                                       {"gfx950", "", true},
                                                                       {"gfx950", "0", false},
                                                                       {"gfx950", "1", true},
                                                                       {"gfx1250", "", false},
                                                                       {"gfx1250", "0", false},
                                                                       {"gfx1250", "1", true}}),
                         ::testing::PrintToStringParamName());

TEST_P(Teardown, FreesAllAddressReservationsOrNone) {
  in_processes(1, {.arch = GetParam().arch}, [](int) {
    if (!GetParam().setting.empty()) setenv("WARPWIRE_FREE_ADDRESSES", GetParam().setting.c_str(), 1);
    constexpr int kRanks = 2;
    on_ranks(kRanks, expect_all_to_all);
    // Each GPU keeps one mapping, for the counts of its rings. Of all others, at most the addresses stay.
    const pretended::CallCounts& calls = pretended::call_counts();
    EXPECT_EQ(calls.live_mappings, kRanks);
    EXPECT_GT(calls.address_reservations, kRanks);
    EXPECT_EQ(calls.address_frees, GetParam().frees ? calls.address_reservations - kRanks : 0);
  });
}

TEST(HipBackend, Runtime70GetsDescriptorsInItsOwnForm) {
  in_processes(2, {.hip_minor = 0}, [](int) {
    Communicator comm = connect_process();
    expect_all_to_all(comm);
  });
}

TEST(HipBackend, AnArchitectureWithNoKernelsIsNamed) {
  in_processes(1, {.arch = "gfx90a"}, [](int) {
    expect_error<Unsupported>([] { connect_process(); }, {"gfx90a", "WARPWIRE_HIP_ARCHITECTURES"});
    EXPECT_NE(detail::make_backend({"auto", std::nullopt, 0, under_test().sysfs})->device().backend, "hip");
  });
}

TEST(HipBackend, MemoryThatIsNotWarpwiresIsRefusedWithoutAskingTheRuntime) {
  in_processes(1, {}, [](int) {
    Communicator comm = connect_process();
    const auto memory = backend_of(comm).allocate_private(64, comm.stream());
    expect_error<InvalidArgument>([&] { comm.register_memory(memory.get(), 64); }, {"not in shareable memory"});
  });
}

TEST(HipBackend, OnAnRdmaCardAUcxWithoutRocmIsRefusedWithTheWayOut) {
  if (!detail::ucx::is_installed()) GTEST_SKIP() << "It needs UCX.";
  in_processes(1, {}, [](int) {
    // So that loopback can stand in for the card.
    const ScopedSetting transports("UCX_TLS", "tcp");
    const detail::TransportChoice choice{{{"lo", true, ""}}, "hip", {}, {}, 1};
    expect_error<Unsupported>([&] { detail::open_ucx(choice); }, {"UCX", "--with-rocm"});
  });
}

}  // namespace
}  // namespace warpwire::test
