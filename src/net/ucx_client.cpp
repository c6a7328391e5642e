#include "net/ucx_client.hpp"

#include <algorithm>
#include <deque>

#include "base/system.hpp"
#include "bootstrap/wire.hpp"
#include "net/ucx_wire.hpp"

namespace warpwire::detail::ucx {
namespace {

// Of pieces that have no answer yet. It bounds what a peer holds for this rank's gets.
constexpr std::size_t kMostBytesUnderWay = 16 << 20;

struct NumberedRegion : RemoteRegion {
  explicit NumberedRegion(std::uint64_t given) : number(given) {}

  std::uint64_t number;
};

}  // namespace

/// The peer carries them out in order, so a fence has nothing to do.
class Client::Orders : public Endpoint {
 public:
  Orders(Client& client, std::string_view address) : client_(client), wire_(client.worker_, address) {
    client_.endpoints_.emplace(name_, this);
  }
  Orders(const Orders&) = delete;
  Orders& operator=(const Orders&) = delete;
  ~Orders() override { client_.endpoints_.erase(name_); }

  std::unique_ptr<RemoteRegion> open(std::string_view key) override {
    return std::make_unique<NumberedRegion>(Reader(key).integer<std::uint64_t>());
  }

  void put(const Transfer& transfer) override {
    add(Order::Kind::put, transfer.local, client_.copier_, transfer.remote_region, transfer.remote, transfer.bytes);
  }
  void get(const Transfer& transfer) override {
    add(Order::Kind::get, transfer.local, client_.copier_, transfer.remote_region, transfer.remote, transfer.bytes);
  }
  void store(const void* value, const RemoteRegion& region, std::uint64_t remote, std::size_t bytes) override {
    add(Order::Kind::put, static_cast<std::byte*>(const_cast<void*>(value)), nullptr, region, remote, bytes);
  }

  void fence() override {}
  bool fence_needs_flush() const override { return false; }

  void begin_flush() override { flush_ends_at_ = answered_ + pieces_.size(); }
  bool flush_has_ended() override { return answered_ >= flush_ends_at_ && works(); }

  std::optional<std::string> trouble() const override { return trouble_ ? trouble_ : wire_.trouble(); }

  void take(const Answer& answer, std::span<std::byte> data) {
    if (!works() || sent_ == 0) return;
    const Piece& piece = pieces_.front();
    const bool is_get = piece.order.kind == Order::Kind::get;
    if (answer.refused != 0 || answer.number != answered_ || data.size() != (is_get ? piece.order.bytes : 0)) {
      trouble_ = "it refused a transfer, whose memory is not exposed there or could not be copied";
      return;
    }
    if (piece.copier == nullptr) {
      std::ranges::copy(data, piece.local);
    } else if (is_get && !succeeds([&] { piece.copier->write(piece.local, data.data(), data.size()); })) {
      return;
    }
    bytes_under_way_ -= piece.order.bytes;
    pieces_.pop_front();
    --sent_;
    ++answered_;
    send_more();
  }

  void send_more() {
    RequestParameters parameters = wire_.tracked(RequestParameters::kFlags | RequestParameters::kMemoryType);
    parameters.flags = RequestParameters::kSendEagerly | RequestParameters::kSendForReply;
    while (works() && sent_ < pieces_.size() && bytes_under_way_ < kMostBytesUnderWay) {
      const Piece& piece = pieces_[sent_];
      const Order& order = piece.order;
      const bool is_put = order.kind == Order::Kind::put;
      if (is_put && piece.copier != nullptr && wire_.is_sending()) return;
      ++sent_;
      const std::byte* data = is_put ? stage(piece) : nullptr;
      if (!works()) return;
      bytes_under_way_ += order.bytes;
      wire_.track(library().ucp_am_send_nbx(wire_.handle(), Order::kId, &order, sizeof order, data,
                                            is_put ? order.bytes : 0, &parameters));
    }
  }

 private:
  struct Piece {
    Order order;
    std::byte* local;
    HostCopier* copier;  ///< For `local`, unless that is host memory.
  };

  bool works() const { return !trouble_ && wire_.works(); }

  template <class Copy>
  bool succeeds(Copy copy) {
    try {
      copy();
    } catch (const Error& error) {
      trouble_ = error.what();
    }
    return !trouble_;
  }

  /// A put's bytes in host memory.
  const std::byte* stage(const Piece& piece) {
    if (piece.copier == nullptr) return piece.local;
    staged_.resize(std::max<std::size_t>(staged_.size(), piece.order.bytes));
    succeeds([&] { piece.copier->read(staged_.data(), piece.local, piece.order.bytes); });
    return staged_.data();
  }

  void add(Order::Kind kind, std::byte* local, HostCopier* copier, const RemoteRegion& region, std::uint64_t remote,
           std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += kPieceBytes) {
      const Order order{.endpoint = name_,
                        .number = answered_ + pieces_.size(),
                        .region = static_cast<const NumberedRegion&>(region).number,
                        .address = remote + at,
                        .bytes = static_cast<std::uint32_t>(std::min(kPieceBytes, bytes - at)),
                        .kind = kind};
      pieces_.push_back({order, local + at, copier});
    }
    send_more();
  }

  Client& client_;
  std::uint64_t name_ = Reader(random_bytes(8)).integer<std::uint64_t>();
  std::deque<Piece> pieces_;  ///< Those with no answer.
  std::size_t sent_ = 0;      ///< The first so many of those.
  std::size_t bytes_under_way_ = 0;
  std::uint64_t answered_ = 0;
  std::uint64_t flush_ends_at_ = 0;
  std::optional<std::string> trouble_;
  std::vector<std::byte> staged_;  ///< One piece at a time, which stays in the cache.
  Wire wire_;                      // Last, as it refers to the pieces.
};

Client::Client(Handle worker, HostCopier* copier) : worker_(worker), copier_(copier) {
  on_message<Answer, &Client::take>(worker, *this);
}

std::unique_ptr<Endpoint> Client::connect(std::string_view address) { return std::make_unique<Orders>(*this, address); }

void Client::send_more() {
  if (copier_ == nullptr) return;
  for (const auto& [name, endpoint] : endpoints_) endpoint->send_more();
}

void Client::take(const Answer& answer, std::span<std::byte> data, Handle /*sender*/) {
  if (const auto found = endpoints_.find(answer.endpoint); found != endpoints_.end()) found->second->take(answer, data);
}

}  // namespace warpwire::detail::ucx
