#include "net/striping.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "base/arithmetic.hpp"
#include "base/system.hpp"
#include "bootstrap/wire.hpp"

namespace warpwire::detail {
namespace {

constexpr std::size_t kSmallestPiece = 32 << 10;

template <class Part>
using Parts = std::vector<std::unique_ptr<Part>>;

/// `make(part)` of each part.
template <class Part, class Make>
auto each_of(const Parts<Part>& parts, Make make) {
  std::vector<decltype(make(*parts.front()))> results;
  results.reserve(parts.size());
  for (const auto& part : parts) results.push_back(make(*part));
  return results;
}

/// Of addresses or keys.
std::string join(const std::vector<std::string>& texts) {
  Writer writer;
  for (const std::string& text : texts) writer.text(text);
  return writer.bytes();
}

struct StripedRegion : Region {
  std::string key() const override {
    return join(each_of(parts, [](const Region& part) { return part.key(); }));
  }

  Parts<Region> parts;
};

struct StripedRemoteRegion : RemoteRegion {
  Parts<RemoteRegion> parts;
};

const RemoteRegion& part_of(const RemoteRegion& region, std::size_t index) {
  return *static_cast<const StripedRemoteRegion&>(region).parts[index];
}

class StripedEndpoint : public Endpoint {
 public:
  explicit StripedEndpoint(Parts<Endpoint> parts) : parts_(std::move(parts)) {}

  std::unique_ptr<RemoteRegion> open(std::string_view key) override {
    Reader keys(key);
    auto region = std::make_unique<StripedRemoteRegion>();
    region->parts = each_of(parts_, [&](Endpoint& part) { return part.open(keys.text()); });
    return region;
  }

  void put(const Transfer& transfer) override { cut(transfer, &Endpoint::put); }
  void get(const Transfer& transfer) override { cut(transfer, &Endpoint::get); }
  void store(const void* value, const RemoteRegion& region, std::uint64_t remote, std::size_t bytes) override {
    parts_.front()->store(value, part_of(region, 0), remote, bytes);
  }

  void fence() override { parts_.front()->fence(); }
  bool fence_needs_flush() const override { return true; }

  void begin_flush() override {
    for (const auto& part : parts_) part->begin_flush();
  }
  bool flush_has_ended() override {
    return std::ranges::all_of(parts_, [](const auto& part) { return part->flush_has_ended(); });
  }

  std::optional<std::string> trouble() const override {
    for (const auto& part : parts_) {
      if (auto found = part->trouble()) return found;
    }
    return std::nullopt;
  }

 private:
  void cut(const Transfer& whole, void (Endpoint::*start)(const Transfer&)) {
    const std::size_t piece = std::max(kSmallestPiece, divide_up(whole.bytes, parts_.size()));
    for (std::size_t at = 0; at < whole.bytes; at += piece) {
      const std::size_t index = pieces_++ % parts_.size();
      (*parts_[index].*start)({*static_cast<const StripedRegion&>(whole.local_region).parts[index], whole.local + at,
                               part_of(whole.remote_region, index), whole.remote + at,
                               std::min(piece, whole.bytes - at)});
    }
  }

  Parts<Endpoint> parts_;
  std::size_t pieces_ = 0;
};

class StripedWorker : public Worker {
 public:
  explicit StripedWorker(Parts<Worker> parts) : parts_(std::move(parts)), events_(epoll_create1(EPOLL_CLOEXEC)) {
    if (!events_) throw_system_error("epoll_create1");
  }

  std::string address() const override {
    return join(each_of(parts_, [](const Worker& part) { return part.address(); }));
  }

  std::unique_ptr<Endpoint> connect(std::string_view address) override {
    Reader addresses(address);
    return std::make_unique<StripedEndpoint>(
        each_of(parts_, [&](Worker& part) { return part.connect(addresses.text()); }));
  }

  bool progress() override {
    bool moved = false;
    for (const auto& part : parts_) moved |= part->progress();
    return moved;
  }

  std::optional<int> arm() override {
    for (const auto& part : parts_) {
      const std::optional<int> descriptor = part->arm();
      if (!descriptor) return std::nullopt;
      // After the first time it is there already.
      epoll_event event{EPOLLIN, {}};
      epoll_ctl(events_.get(), EPOLL_CTL_ADD, *descriptor, &event);
    }
    return events_.get();
  }

 private:
  Parts<Worker> parts_;
  Descriptor events_;
};

class StripedTransport : public Transport {
 public:
  explicit StripedTransport(Parts<Transport> parts) : parts_(std::move(parts)) {}

  std::unique_ptr<Worker> create_worker() override {
    return std::make_unique<StripedWorker>(each_of(parts_, [](Transport& part) { return part.create_worker(); }));
  }

  std::unique_ptr<Region> expose(std::byte* data, std::size_t bytes) override {
    auto region = std::make_unique<StripedRegion>();
    region->parts = each_of(parts_, [&](Transport& part) { return part.expose(data, bytes); });
    return region;
  }

 private:
  Parts<Transport> parts_;
};

}  // namespace

std::unique_ptr<Transport> stripe_over(std::vector<std::unique_ptr<Transport>> stripes) {
  return std::make_unique<StripedTransport>(std::move(stripes));
}

}  // namespace warpwire::detail
