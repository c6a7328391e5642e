// Sets UCX up for each of a rank's cards.
#include <fmt/format.h>

#include "base/deadline.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "net/striping.hpp"
#include "net/ucx_client.hpp"
#include "net/ucx_endpoint.hpp"
#include "net/ucx_server.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {
namespace ucx {
namespace {

/// What UCX has for a backend's memory on an RDMA card.
struct MemoryKind {
  static MemoryKind of(const std::string& backend) {
    if (backend == "cuda") return {MemoryType::cuda, ",cuda_copy", "Install conda-forge's `ucx`"};
    if (backend == "hip") return {MemoryType::rocm, ",rocm_copy", "Build UCX with `./configure --with-rocm=/opt/rocm`"};
    return {MemoryType::host, "", ""};
  }

  MemoryType type;
  const char* transports;
  const char* how_to_get;
};

class UcxWorker : public Worker {
 public:
  /// With a directory, its transfers are messages.
  UcxWorker(Handle context, const std::shared_ptr<Directory>& directory, std::unique_ptr<HostCopier> copier)
      : copier_(std::move(copier)) {
    const WorkerParameters parameters{};
    Handle worker = nullptr;
    WW_UCX(ucp_worker_create, context, &parameters, &worker);
    worker_.reset(worker);
    WW_UCX(ucp_worker_get_efd, worker, &events_);
    if (!directory) return;
    server_.emplace(worker, directory, copier_.get());
    client_.emplace(worker, copier_.get());
  }

  std::string address() const override {
    WorkerAttributes attributes{};
    WW_UCX(ucp_worker_query, worker_.get(), &attributes);
    std::string address(static_cast<const char*>(attributes.address), attributes.address_bytes);
    ucx_.ucp_worker_release_address(worker_.get(), attributes.address);
    return address;
  }

  std::unique_ptr<Endpoint> connect(std::string_view address) override {
    return client_ ? client_->connect(address) : ucx::connect(worker_.get(), address);
  }

  bool progress() override {
    const bool worked = ucx_.ucp_worker_progress(worker_.get()) != 0;
    if (client_) client_->send_more();
    return worked;
  }

  std::optional<int> arm() override {
    if (progress() || ucx_.ucp_worker_arm(worker_.get()) == Status::busy) return std::nullopt;
    return events_;
  }

 private:
  const Library& ucx_ = library();
  std::unique_ptr<HostCopier> copier_;
  std::optional<Server> server_;
  std::optional<Client> client_;
  std::unique_ptr<void, void (*)(Handle)> worker_{nullptr, ucx_.ucp_worker_destroy};
  int events_ = -1;
};

/// UCX's own variables come first, except where the library's correctness or its user's choice is at stake.
class Settings {
 public:
  Settings(const TransportChoice& choice, const Card& card) {
    Handle handle = nullptr;
    WW_UCX(ucp_config_read, nullptr, nullptr, &handle);
    handle_.reset(handle);
    set("NET_DEVICES", card.name);
    set("MAX_RMA_RAILS", "1");
    // By default a fence waits for all of a worker's peers, with no deadline, and over Soft-RoCE breaks the connection.
    set("FENCE_MODE", "ep_based");
    // It would turn a put into a rendezvous, which that fence is not known to order.
    set("RMA_PPLN_ENABLE", "n");
    if (!card.rdma) {
      set("TLS", "tcp");
      // Or a firewall that drops packets would hold the proxy, and so `close`, for minutes.
      suggest("TCP_CONN_NB", "y");
      suggest("TCP_TX_SEG_SIZE", "256k");
      suggest("TCP_RX_SEG_SIZE", "256k");
      suggest("TCP_MAX_NUM_EPS", "inf");
      suggest("TCP_BRIDGE_ENABLE", "y");
      return;
    }
    suggest("TLS", std::string("ib") + MemoryKind::of(choice.backend).transports);
    if (choice.service_level) set("IB_SL", std::to_string(*choice.service_level));
    if (choice.traffic_class) set("IB_TRAFFIC_CLASS", std::to_string(*choice.traffic_class));
  }

  Handle handle() const { return handle_.get(); }

 private:
  void set(const std::string& name, const std::string& value) const {
    check(library().ucp_config_modify(handle(), name.c_str(), value.c_str()),
          fmt::format("Setting UCX_{}={}", name, value).c_str());
  }
  void suggest(const std::string& name, const std::string& value) const {
    if (!setting(("UCX_" + name).c_str())) set(name, value);
  }

  std::unique_ptr<void, void (*)(Handle)> handle_{nullptr, library().ucp_config_release};
};

class UcxTransport : public Transport {
 public:
  UcxTransport(const TransportChoice& choice, const Card& card)
      : card_(card.name),
        scratch_(choice.scratch),
        open_copier_(choice.open_copier),
        memory_type_(MemoryKind::of(choice.backend).type) {
    const Settings settings(choice, card);
    ContextParameters parameters{.endpoints = static_cast<std::size_t>(choice.peers)};
    if (!card.rdma) {
      directory_ = std::make_shared<Directory>();
      parameters.features = ContextParameters::kMessages | ContextParameters::kWakeup;
    }
    Handle context = nullptr;
    const Status status = library().ucp_init_version(kMajor, kLeastMinor, &parameters, settings.handle(), &context);
    if (status != Status::ok) {
      throw Unsupported(fmt::format(
          "{} cannot use {}: ucp_init failed with \"{}\". An RDMA card needs a UCX that was built with verbs, such as "
          "conda-forge's. The option `devices` or WARPWIRE_NET_DEVICES chooses another card.",
          library().file, card_, library().ucs_status_string(status)));
    }
    context_ = {context, library().ucp_cleanup};
    if (card.rdma) require_memory_of(choice.backend);
    log_info(fmt::format("The network path uses {}, through {}.", card_, library().file));
  }

  std::unique_ptr<Worker> create_worker() override {
    auto worker = std::make_unique<UcxWorker>(context_.get(), directory_, directory_ ? open_copier_() : nullptr);
    if (memory_type_ != MemoryType::host) put_to_itself(*worker);
    return worker;
  }

  std::unique_ptr<Region> expose(std::byte* data, std::size_t bytes) override {
    if (directory_) return directory_->expose({data, bytes});
    try {
      return std::make_unique<UcxRegion>(context_,
                                         MapParameters{.address = data, .bytes = bytes, .memory_type = memory_type_});
    } catch (const Error& error) {
      throw Error(fmt::format("{} cannot take a window of {} bytes: {} {}", card_, bytes, error.what(),
                              memory_type_ == MemoryType::host
                                  ? "See that `ulimit -l` allows as much."
                                  : "An RDMA card needs GPUDirect, or AMD's PeerDirect, for GPU memory."));
    }
  }

 private:
  void require_memory_of(const std::string& backend) const {
    ContextAttributes attributes{};
    WW_UCX(ucp_context_query, context_.get(), &attributes);
    if ((attributes.memory_types >> static_cast<unsigned>(memory_type_) & 1) != 0) return;
    throw Unsupported(
        fmt::format("{} cannot carry the memory of backend \"{}\". {}, and name its folder in WARPWIRE_UCX.",
                    library().file, backend, MemoryKind::of(backend).how_to_get));
  }

  /// What UCX and the driver set up for a worker's first copy can wait for a kernel which is waiting for the copy.
  void put_to_itself(Worker& worker) {
    constexpr double kSeconds = 20;
    const auto region = expose(scratch_, 16);
    const auto endpoint = worker.connect(worker.address());
    const auto remote = endpoint->open(region->key());
    endpoint->put({*region, scratch_, *remote, reinterpret_cast<std::uintptr_t>(scratch_ + 8), 8});
    endpoint->begin_flush();
    for (const Deadline deadline(kSeconds); !endpoint->flush_has_ended(); worker.progress()) {
      if (!endpoint->trouble() && !deadline.passed()) continue;
      throw Error(fmt::format("{} cannot carry GPU memory to itself: {}.", card_,
                              endpoint->trouble().value_or(fmt::format("nothing came within {} s", kSeconds))));
    }
  }

  std::string card_;
  std::byte* scratch_;
  std::function<std::unique_ptr<HostCopier>()> open_copier_;
  MemoryType memory_type_;
  std::shared_ptr<void> context_;
  std::shared_ptr<Directory> directory_;
};

}  // namespace
}  // namespace ucx

std::unique_ptr<Transport> open_ucx(const TransportChoice& choice) {
  if (choice.cards.size() == 1) return std::make_unique<ucx::UcxTransport>(choice, choice.cards.front());
  std::vector<std::unique_ptr<Transport>> stripes;
  for (const Card& card : choice.cards) {
    // An RDMA card acknowledges a write before it is in memory, so a signal through another card could overtake it.
    if (card.rdma)
      throw Unsupported(
          fmt::format("A rank can use several interfaces together, but only one RDMA card. Name {} alone.", card.name));
    stripes.push_back(std::make_unique<ucx::UcxTransport>(choice, card));
  }
  return stripe_over(std::move(stripes));
}

}  // namespace warpwire::detail
