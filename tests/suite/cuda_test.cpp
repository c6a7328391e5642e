// What only the CUDA backend has. These are built into the suite with it, and run with --target=cuda.
#include "backend/gpu/gpu.hpp"
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kCudaOptions{.num_experts = 4, .top_k = 2, .hidden = 32, .max_tokens = 8};

class Cuda : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!under_test().is_gpu()) GTEST_SKIP() << "it needs --target=cuda";
  }
};

TEST_F(Cuda, ThreadsThatShareAGpuCannotUseTheDefaultStream) {
  const auto on_first_gpu = [](detail::CommSetup& setup) { setup.options.device = 0; };
  on_ranks(2,
           [](Communicator& comm) {
             expect_error<InvalidArgument>([&] { comm.synchronize(Stream{}); }, {"default stream"});
           },
           {.customise = on_first_gpu});
  on_ranks(1, [](Communicator& comm) {
    MoeRig rig(comm, kCudaOptions, {.in_output = false});
    const Batch batch(kCudaOptions, {8}, 1);
    rig.upload_inputs(batch);
    rig.upload_results(batch, {});
    rig.combine(rig.dispatch(8, Stream{}), Stream{});
    comm.synchronize(Stream{});
    rig.expect_sums(batch);
  });
}

TEST_F(Cuda, HostMemoryIsRefusedBeforeAKernelTouchesIt) {
  on_ranks(1, [](Communicator& comm) {
    MoeRig rig(comm, kCudaOptions);
    const std::vector<std::int32_t> ids(16);
    expect_error<InvalidArgument>([&] { rig.moe.dispatch({rig.x, 8}, ids.data()); }, {"expert_ids", "GPU can reach"});
  });
}

TEST_F(Cuda, TheNetworkWithinANodeIsRefusedAtOnceUnlessItWasAskedFor) {
  for (const bool from_host : {true, false}) {
    on_ranks(1, [&](Communicator& comm) {
      Kernels kernels(comm);
      const Window window = comm.allocate(8192);
      const auto put = [&] {
        from_host ? comm.put(window, 0, nullptr, 0, {.path = Path::network})
                  : kernels.run("channel_amid_a_crowd",
                                {.window = window.handle(), .path = Path::network, .value = 1, .bytes = 4096});
        comm.synchronize();
      };
      EXPECT_LT(seconds_taken([&] { expect_error<Unsupported>(put, {R"(connections="all")"}); }), 10);
    });
  }
}

TEST_F(Cuda, CreationWhileTheCallersOwnStreamIsCapturedIsRefusedPlainly) {
  on_ranks(1, [](Communicator& comm) {
    const auto stream = backend_of(comm).create_stream();
    expect_error<InvalidArgument>([&] { backend_of(comm).capture(*stream, [&] { comm.allocate(64); }); },
                                  {"while a graph is being captured"});
    EXPECT_EQ(comm.allocate(64).nbytes(), 64);
  });
}

TEST_F(Cuda, TheCallersOwnVirtualMemoryCanBeRegistered) {
  on_ranks(2, [](Communicator& comm) {
    const detail::BackendChoice choice{"cuda", comm.device(), 0};
    const auto& gpu = detail::cuda::Gpu::open(choice);
    const detail::cuda::ContextScope scope(gpu.context());
    const std::size_t bytes = 2 * gpu.info().granularity;
    const CUmemAllocationProp properties = gpu.shareable_memory();
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr range = 0;
    // The allocation lies in the middle of a larger reservation, as in a caching allocator.
    WW_GPU(reserve_addresses, &range, 3 * bytes, 0, 0, 0);
    WW_GPU(create_memory, &handle, bytes, &properties, 0);
    WW_GPU(map, range + bytes, bytes, 0, handle, 0);
    WW_GPU(set_access, range + bytes, bytes, &access, 1);
    std::byte* data = detail::cuda::host_form(range + bytes) + 0x2400 + comm.rank() * gpu.info().granularity;
    upload(comm, data, random_bytes(300, comm.rank()));
    Window window = comm.register_memory(data, 300);
    EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view(1 - comm.rank()).data(), 300),
                     random_bytes(300, 1 - comm.rank())));
    comm.barrier();
    window.close();
    WW_GPU(unmap, range + bytes, bytes);
    WW_GPU(release_memory, handle);
    WW_GPU(free_addresses, range, 3 * bytes);
  });
}

TEST_F(Cuda, AnExchangeTakesTheBytesThatItSaysAndGivesThemBack) {
  const MoeOptions options{
      .num_experts = 256, .top_k = 8, .hidden = 7168, .max_tokens = 1024, .dtype = Dtype::fp8_e4m3, .scale_bytes = 224};
  on_ranks(1, [&](Communicator& comm) {
    MoeExchange(comm, options).close();  // The first one also loads the kernels.
    const std::size_t before = backend_of(comm).free_bytes();
    MoeExchange moe(comm, options);
    EXPECT_EQ(before - backend_of(comm).free_bytes(), MoeExchange::bytes_needed(1, options));
    moe.close();
    EXPECT_EQ(backend_of(comm).free_bytes(), before);
  });
}

TEST_F(Cuda, ClosingReleasesAKernelThatWaits) {
  std::atomic<bool> closed = false;
  on_ranks(2, [&](Communicator& comm) {
    MoeRig rig(comm, kCudaOptions);
    if (comm.rank() == 0) {
      rig.dispatch(8);
      EXPECT_LT(seconds_taken([&] { comm.close(); }), under_test().seconds(1));
      closed = true;
    }
    while (!closed) sleep_seconds(0.001);
  });
}

}  // namespace
}  // namespace warpwire::test
