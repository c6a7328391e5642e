// Compares the library's own declarations of hsakmt with hsakmt's header.
#include "backend/hip/hsakmt_abi.hpp"

#include <gtest/gtest.h>

#if __has_include(<hsakmt/hsakmttypes.h>)
#include <hsakmt/hsakmttypes.h>
#endif

namespace warpwire::detail::hsakmt {
namespace {

TEST(HsakmtAbi, IsHsakmts) {
#if __has_include(<hsakmt/hsakmttypes.h>)
  EXPECT_EQ(kAlreadyOpen, HSAKMT_STATUS_KERNEL_ALREADY_OPENED);
  EXPECT_EQ(kNormalPriority, HSA_QUEUE_PRIORITY_NORMAL);
  EXPECT_EQ(static_cast<unsigned>(QueueType::sdma), HSA_QUEUE_SDMA);
  EXPECT_EQ(static_cast<unsigned>(QueueType::sdma_xgmi), HSA_QUEUE_SDMA_XGMI);
  EXPECT_EQ(static_cast<unsigned>(QueueType::sdma_by_engine), HSA_QUEUE_SDMA_BY_ENG_ID);

  EXPECT_EQ(sizeof(Version), sizeof(HsaVersionInfo));
  EXPECT_EQ(offsetof(Version, minor), offsetof(HsaVersionInfo, KernelInterfaceMinorVersion));
  EXPECT_EQ(sizeof(System), sizeof(HsaSystemProperties));
  EXPECT_EQ(offsetof(System, nodes), offsetof(HsaSystemProperties, NumNodes));
  EXPECT_GE(sizeof(Queue), sizeof(HsaQueueResource));
  EXPECT_EQ(offsetof(Queue, id), offsetof(HsaQueueResource, QueueId));
  EXPECT_EQ(offsetof(Queue, doorbell), offsetof(HsaQueueResource, Queue_DoorBell_aql));
  EXPECT_EQ(offsetof(Queue, write_pointer), offsetof(HsaQueueResource, Queue_write_ptr_aql));
  EXPECT_EQ(offsetof(Queue, read_pointer), offsetof(HsaQueueResource, Queue_read_ptr_aql));

  HsaMemFlags flags{};
  flags.ui32.NonPaged = flags.ui32.HostAccess = flags.ui32.ExecuteAccess = 1;
  flags.ui32.NoNUMABind = flags.ui32.Uncached = 1;
  EXPECT_EQ(sizeof(MemoryFlags), sizeof flags);
  EXPECT_EQ(kRingMemory.bits, flags.Value);
#else
  GTEST_SKIP() << "It needs hsakmt's header, from ROCm or scripts/install-old-hip.sh.";
#endif
}

}  // namespace
}  // namespace warpwire::detail::hsakmt
