#include "support/shuffled_network.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <random>
#include <set>
#include <shared_mutex>

#include "base/system.hpp"

namespace warpwire::test {
namespace {

using detail::Endpoint;
using detail::Region;
using detail::RemoteRegion;
using detail::Transport;
using detail::Worker;

/// What comes for a region that has been destroyed is lost, as a card would refuse it.
struct Door {
  std::shared_mutex mutex;
  bool open = true;
};

/// Its key is the address of its door, as addresses mean the same on all ranks.
class OwnRegion : public Region {
 public:
  OwnRegion() = default;
  OwnRegion(const OwnRegion&) = delete;
  OwnRegion& operator=(const OwnRegion&) = delete;
  ~OwnRegion() override {
    const std::lock_guard lock(door_->mutex);
    door_->open = false;
  }

  std::string key() const override { return std::to_string(reinterpret_cast<std::uintptr_t>(door_)); }

 private:
  static Door* new_door() {
    struct Doors {
      std::mutex mutex;
      std::deque<Door> all;
    };
    auto& doors = detail::immortal<Doors>();
    const std::lock_guard lock(doors.mutex);
    return &doors.all.emplace_back();
  }

  Door* door_ = new_door();
};

struct PeersRegion : RemoteRegion {
  explicit PeersRegion(std::string_view key) : door(reinterpret_cast<Door*>(std::stoull(std::string(key)))) {}

  Door* door;
};

class ShuffledEndpoint : public Endpoint {
 public:
  explicit ShuffledEndpoint(std::set<ShuffledEndpoint*>& all) : all_(all) { all_.insert(this); }
  ShuffledEndpoint(const ShuffledEndpoint&) = delete;
  ShuffledEndpoint& operator=(const ShuffledEndpoint&) = delete;
  ~ShuffledEndpoint() override { all_.erase(this); }

  std::unique_ptr<RemoteRegion> open(std::string_view key) override { return std::make_unique<PeersRegion>(key); }

  void put(const Transfer& t) override {
    add(t.remote_region, {Kind::put, reinterpret_cast<std::byte*>(t.remote), t.local, t.bytes});
  }
  void get(const Transfer& t) override {
    add(t.remote_region, {Kind::get, t.local, reinterpret_cast<std::byte*>(t.remote), t.bytes});
  }
  void store(const void* value, const RemoteRegion& region, std::uint64_t remote, std::size_t bytes) override {
    add(region, {Kind::store, reinterpret_cast<std::byte*>(remote), value, bytes});
  }

  void fence() override { ++fences_; }
  bool fence_needs_flush() const override { return false; }
  void begin_flush() override { flushed_ = added_; }
  bool flush_has_ended() override { return under_way_.empty() || under_way_.front().number >= flushed_; }
  std::optional<std::string> trouble() const override { return std::nullopt; }

  bool is_busy() const { return !under_way_.empty(); }

  void perhaps_deliver_one(std::minstd_rand& random) {
    if (under_way_.empty() || random() % 4 == 0) return;
    constexpr std::size_t kReach = 64;
    const auto chosen =
        under_way_.begin() + static_cast<std::ptrdiff_t>(random() % std::min(kReach, under_way_.size()));
    const auto holds_back = [&](const Operation& other) {
      return other.kind != Kind::get && other.fences < chosen->fences;
    };
    const auto blocker = std::find_if(under_way_.begin(), chosen, holds_back);
    deliver(*blocker);
    under_way_.erase(blocker);
  }

 private:
  enum class Kind { put, get, store };

  struct Operation {
    Kind kind;
    std::byte* to;
    const void* from;
    std::size_t bytes;
    Door* door = nullptr;
    std::uint64_t number = 0;
    std::uint64_t fences = 0;  ///< Before it.
  };

  void add(const RemoteRegion& region, Operation operation) {
    operation.door = static_cast<const PeersRegion&>(region).door;
    operation.number = added_++;
    operation.fences = fences_;
    under_way_.push_back(operation);
  }

  template <class Word>
  static void store_word(const Operation& operation) {
    Word word = 0;
    std::memcpy(&word, operation.from, sizeof word);
    std::atomic_ref(*reinterpret_cast<Word*>(operation.to)).store(word, std::memory_order_release);
  }

  static void deliver(const Operation& operation) {
    const std::shared_lock lock(operation.door->mutex);
    if (!operation.door->open) return;
    if (operation.kind != Kind::store) return void(std::memcpy(operation.to, operation.from, operation.bytes));
    operation.bytes == 4 ? store_word<std::uint32_t>(operation) : store_word<std::uint64_t>(operation);
  }

  std::set<ShuffledEndpoint*>& all_;
  std::deque<Operation> under_way_;
  std::uint64_t added_ = 0;
  std::uint64_t flushed_ = 0;
  std::uint64_t fences_ = 0;
};

class ShuffledWorker : public Worker {
 public:
  std::string address() const override { return {}; }
  std::unique_ptr<Endpoint> connect(std::string_view /*address*/) override {
    return std::make_unique<ShuffledEndpoint>(endpoints_);
  }

  // It never says that it has worked, so that the proxy lets kernels run between two deliveries.
  bool progress() override {
    for (ShuffledEndpoint* endpoint : endpoints_) endpoint->perhaps_deliver_one(random_);
    return false;
  }

  std::optional<int> arm() override {
    return std::ranges::any_of(endpoints_, &ShuffledEndpoint::is_busy) ? std::nullopt : std::optional(-1);
  }

 private:
  std::set<ShuffledEndpoint*> endpoints_;
  std::minstd_rand random_{std::random_device{}()};
};

struct ShuffledNetwork : Transport {
  std::unique_ptr<Worker> create_worker() override { return std::make_unique<ShuffledWorker>(); }
  std::unique_ptr<Region> expose(std::byte* /*data*/, std::size_t /*bytes*/) override {
    return std::make_unique<OwnRegion>();
  }
};

struct UnfencedEndpoint : Endpoint {
  explicit UnfencedEndpoint(std::unique_ptr<Endpoint> endpoint) : real(std::move(endpoint)) {}

  void fence() override {}
  bool fence_needs_flush() const override { return false; }

  std::unique_ptr<RemoteRegion> open(std::string_view key) override { return real->open(key); }
  void put(const Transfer& transfer) override { real->put(transfer); }
  void get(const Transfer& transfer) override { real->get(transfer); }
  void store(const void* value, const RemoteRegion& region, std::uint64_t remote, std::size_t bytes) override {
    real->store(value, region, remote, bytes);
  }
  void begin_flush() override { real->begin_flush(); }
  bool flush_has_ended() override { return real->flush_has_ended(); }
  std::optional<std::string> trouble() const override { return real->trouble(); }

  std::unique_ptr<Endpoint> real;
};

struct UnfencedWorker : Worker {
  explicit UnfencedWorker(std::unique_ptr<Worker> worker) : real(std::move(worker)) {}

  std::unique_ptr<Endpoint> connect(std::string_view address) override {
    return std::make_unique<UnfencedEndpoint>(real->connect(address));
  }
  std::string address() const override { return real->address(); }
  bool progress() override { return real->progress(); }
  std::optional<int> arm() override { return real->arm(); }

  std::unique_ptr<Worker> real;
};

struct UnfencedTransport : Transport {
  explicit UnfencedTransport(std::unique_ptr<Transport> transport) : real(std::move(transport)) {}

  std::unique_ptr<Worker> create_worker() override { return std::make_unique<UnfencedWorker>(real->create_worker()); }
  std::unique_ptr<Region> expose(std::byte* data, std::size_t bytes) override { return real->expose(data, bytes); }

  std::unique_ptr<Transport> real;
};

}  // namespace

std::unique_ptr<Transport> open_shuffled_network(const detail::TransportChoice& /*choice*/) {
  return std::make_unique<ShuffledNetwork>();
}

std::unique_ptr<Transport> without_fences(std::unique_ptr<Transport> transport) {
  return std::make_unique<UnfencedTransport>(std::move(transport));
}

}  // namespace warpwire::test
