// Sets the network path's put beside plain UCX calls from a host thread, on the same kind of memory, over loopback.
//
//   warpwire run -n 2 --nodes 2 -- ucx_put [cpu|cuda]
#include <fmt/format.h>

#include <thread>

#include "bench/channel_bench.hpp"
#include "bench/patterns.hpp"
#include "bench/stopwatch.hpp"
#include "net/ucx_library.hpp"

namespace {

using namespace warpwire;
namespace ucx = detail::ucx;

constexpr std::size_t kLarge = 1 << 20;
constexpr int kTurns = 5;

/// A connection from rank 0 to rank 1, set up as the library sets its own up.
class PlainUcx {
 public:
  explicit PlainUcx(Communicator& comm)
      : comm_(comm),
        patterns_(comm, bench::Patterns::keys_for(kLarge)),
        memory_(comm.allocate_local(kLarge)),
        type_(comm.backend() == "cuda" ? ucx::MemoryType::cuda : ucx::MemoryType::host) {
    bench::backend_of(comm).prepare_thread();
    open();
    ucx::WorkerAttributes attributes;
    WW_UCX(ucp_worker_query, worker_, &attributes);
    void* key = nullptr;
    std::size_t key_bytes = 0;
    WW_UCX(ucp_rkey_pack, context_, region_, &key, &key_bytes);
    const std::string their_address = swap(attributes.address, attributes.address_bytes);
    const std::string their_key = swap(key, key_bytes);
    ucx_.ucp_worker_release_address(worker_, attributes.address);
    ucx_.ucp_rkey_buffer_release(key);
    remote_ = bench::all_gather(comm, reinterpret_cast<std::uintptr_t>(memory_.data()))[1];
    if (comm.rank() != 0) return;
    const ucx::EndpointParameters parameters{.address = their_address.data(),
                                             .on_error = [](void*, ucx::Handle, ucx::Status) {}};
    WW_UCX(ucp_ep_create, worker_, &parameters, &endpoint_);
    WW_UCX(ucp_ep_rkey_unpack, endpoint_, their_key.data(), &key_);
  }
  PlainUcx(const PlainUcx&) = delete;
  PlainUcx& operator=(const PlainUcx&) = delete;
  ~PlainUcx() {
    if (key_ != nullptr) ucx_.ucp_rkey_destroy(key_);
    ucx_.ucp_worker_destroy(worker_);
    ucx_.ucp_mem_unmap(context_, region_);
    ucx_.ucp_cleanup(context_);
  }

  /// Collective. On rank 0, the microseconds of `batch` puts and a flush. Every byte is checked.
  double time(std::size_t bytes, int batch, int rounds) {
    const std::uint32_t key = bench::scramble(++runs_);
    patterns_.fill_span(memory_.data(), bytes, comm_.rank() == 0 ? bench::Pattern::bytes : bench::Pattern::poison, key);
    comm_.barrier();
    double us = 0;
    {
      const std::jthread target([&](const std::stop_token& stop) {
        bench::backend_of(comm_).prepare_thread();
        while (comm_.rank() == 1 && !stop.stop_requested()) ucx_.ucp_worker_progress(worker_);
      });
      if (comm_.rank() == 0) {
        put_and_flush(bytes, batch, 2);
        const auto start = std::chrono::steady_clock::now();
        put_and_flush(bytes, batch, rounds);
        us = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / rounds;
      }
      comm_.barrier();
    }
    if (comm_.rank() == 1) patterns_.check_span(memory_.data(), bytes, bench::Pattern::bytes, {key});
    if (!bench::on_all_ranks(comm_, patterns_.wrong_elements() == 0)) throw Error("Plain UCX's bytes are wrong.");
    return us;
  }

 private:
  void open() {
    ucx::Handle settings = nullptr;
    WW_UCX(ucp_config_read, nullptr, nullptr, &settings);
    for (const auto& [name, value] : {std::pair("NET_DEVICES", "lo"),
                                      {"TLS", type_ == ucx::MemoryType::cuda ? "tcp,cuda_copy" : "tcp"},
                                      {"TCP_TX_SEG_SIZE", "256k"},
                                      {"TCP_RX_SEG_SIZE", "256k"}}) {
      WW_UCX(ucp_config_modify, settings, name, value);
    }
    const ucx::ContextParameters context{
        .features = ucx::ContextParameters::kRma, .workers_on_several_threads = 0, .endpoints = 1};
    WW_UCX(ucp_init_version, ucx::kMajor, ucx::kLeastMinor, &context, settings, &context_);
    ucx_.ucp_config_release(settings);
    const ucx::WorkerParameters worker;
    WW_UCX(ucp_worker_create, context_, &worker, &worker_);
    const ucx::MapParameters map{.address = memory_.data(), .bytes = kLarge, .memory_type = type_};
    WW_UCX(ucp_mem_map, context_, &map, &region_);
  }

  std::string swap(const void* data, std::size_t bytes) {
    const auto frames = detail::state_of(comm_)->agree(
        "ucx_put", "", [&] { return detail::Contribution{{static_cast<const char*>(data), bytes}}; });
    return frames[1 - comm_.rank()].bytes;
  }

  void put_and_flush(std::size_t bytes, int batch, int rounds) {
    const ucx::RequestParameters none;
    const ucx::RequestParameters put{.mask = ucx::RequestParameters::kMemoryType | ucx::RequestParameters::kRegion,
                                     .memory_type = type_,
                                     .region = region_};
    const auto is_under_way = [](ucx::Request request) {
      const ucx::Status status = ucx::status_of(request);
      if (status != ucx::Status::in_progress) ucx::check(status, "A transfer");
      return status == ucx::Status::in_progress;
    };
    for (int round = 0; round < rounds; ++round) {
      for (int i = 0; i < batch; ++i) {
        ucx::Request request = ucx_.ucp_put_nbx(endpoint_, memory_.data(), bytes, remote_, key_, &put);
        if (is_under_way(request)) ucx_.ucp_request_free(request);
      }
      ucx::Request flush = ucx_.ucp_ep_flush_nbx(endpoint_, &none);
      if (!is_under_way(flush)) continue;
      while (ucx_.ucp_request_check_status(flush) == ucx::Status::in_progress) ucx_.ucp_worker_progress(worker_);
      WW_UCX(ucp_request_check_status, flush);
      ucx_.ucp_request_free(flush);
    }
  }

  const ucx::Library& ucx_ = ucx::library();
  Communicator& comm_;
  bench::Patterns patterns_;
  View memory_;
  ucx::MemoryType type_;
  ucx::Handle context_ = nullptr;
  ucx::Handle worker_ = nullptr;
  ucx::Handle region_ = nullptr;
  ucx::Handle endpoint_ = nullptr;
  ucx::Handle key_ = nullptr;
  std::uint64_t remote_ = 0;
  std::uint32_t runs_ = 0;
};

bench::ChannelResult time_ours(Communicator& comm, std::size_t bytes, int iterations) {
  const bench::ChannelReport report =
      bench::run_channel_benchmark(comm, {.manner = {.path = Path::network, .callers = bench::Callers::thread},
                                          .sweep = {.min_bytes = bytes, .max_bytes = bytes, .iterations = iterations},
                                          .blocks = 1});
  if (!report.verified()) throw Error("The network path's bytes are wrong.");
  // So that the proxies do not spin through the other's turn.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  return report.results.front();
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr int kRounds = 200;
  constexpr int kBatch = 16;
  Communicator comm = Communicator::from_env({.backend = argc > 1 ? argv[1] : "auto", .network = {.devices = {"lo"}}});
  if (comm.size() != 2) throw InvalidArgument(fmt::format("It takes 2 ranks, and there are {}.", comm.size()));
  PlainUcx plain(comm);
  std::vector<double> our_us;
  std::vector<double> plain_us;
  std::vector<double> our_rate;
  std::vector<double> plain_rate;
  for (int turn = 0; turn < kTurns; ++turn) {
    our_us.push_back(time_ours(comm, 8, kRounds).latency_us);
    plain_us.push_back(plain.time(8, 1, 5 * kRounds));
    our_rate.push_back(time_ours(comm, kLarge, kBatch).gigabytes_per_second);
    plain_rate.push_back(kBatch * kLarge / plain.time(kLarge, kBatch, 5) / 1e3);
  }
  if (comm.rank() != 0) return 0;
  const auto print = [](const char* name, const std::vector<double>& ours, const std::vector<double>& theirs) {
    fmt::print("{:<26} {:>9.2f} {:>10.2f} {:>6.2f}\n", name, bench::median(ours), bench::median(theirs),
               bench::median(ours) / bench::median(theirs));
  };
  fmt::print("{:<26} {:>9} {:>10} {:>6}\n", comm.backend() + " memory over loopback", "warpwire", "plain UCX", "ratio");
  print("8-byte put and flush, us", our_us, plain_us);
  print("1 MiB puts, GB/s", our_rate, plain_rate);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
