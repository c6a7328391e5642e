#include "net/ucx_server.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstring>
#include <mutex>

#include "base/log.hpp"
#include "bootstrap/wire.hpp"

namespace warpwire::detail::ucx {
namespace {

/// A kernel may be polling a word, so it is written whole. Release: pairs with the acquire of that kernel's wait.
template <class Word>
bool store_whole(std::byte* to, const void* from, std::size_t bytes) {
  if (bytes != sizeof(Word) || reinterpret_cast<std::uintptr_t>(to) % sizeof(Word) != 0) return false;
  Word word = 0;
  std::memcpy(&word, from, sizeof word);
  std::atomic_ref(*reinterpret_cast<Word*>(to)).store(word, std::memory_order_release);
  return true;
}

/// It has its own copy of a get's bytes, as their region may be gone before they are sent.
struct Reply {
  Answer answer;
  std::vector<std::byte> data;
};

// The asker finds out for itself if this fails.
void send_reply(Handle asker, std::unique_ptr<Reply> reply) {
  const RequestParameters parameters{
      .mask = RequestParameters::kCallback | RequestParameters::kFlags | RequestParameters::kMemoryType,
      .flags = RequestParameters::kSendEagerly,
      .on_end =
          [](Request request, Status, void* sent) {
            delete static_cast<Reply*>(sent);
            library().ucp_request_free(request);
          },
      .argument = reply.get()};
  Request request = library().ucp_am_send_nbx(asker, Answer::kId, &reply->answer, sizeof(Answer), reply->data.data(),
                                              reply->data.size(), &parameters);
  // NOLINTNEXTLINE(bugprone-unused-return-value): the callback has it.
  if (status_of(request) == Status::in_progress) std::ignore = reply.release();
}

}  // namespace

class Directory::Entry : public Region {
 public:
  Entry(std::shared_ptr<Directory> directory, std::span<std::byte> memory) : directory_(std::move(directory)) {
    const std::lock_guard lock(directory_->mutex_);
    number_ = ++directory_->last_region_;
    directory_->regions_.emplace(number_, memory);
  }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() override {
    const std::lock_guard lock(directory_->mutex_);
    directory_->regions_.erase(number_);
  }

  std::string key() const override { return Writer().integer(static_cast<std::int64_t>(number_)).bytes(); }

 private:
  std::shared_ptr<Directory> directory_;
  std::uint64_t number_ = 0;
};

std::unique_ptr<Region> Directory::expose(std::span<std::byte> memory) {
  return std::make_unique<Entry>(shared_from_this(), memory);
}

bool Directory::carry_out(const Order& order, std::byte* buffer, HostCopier* copier) {
  const std::shared_lock lock(mutex_);
  const auto found = regions_.find(order.region);
  if (found == regions_.end()) return false;
  const std::span<std::byte> region = found->second;
  const std::uint64_t offset = order.address - reinterpret_cast<std::uintptr_t>(region.data());
  if (offset > region.size() || order.bytes > region.size() - offset) return false;
  std::byte* const at = region.data() + offset;
  if (copier != nullptr) {
    try {
      order.kind == Order::Kind::get ? copier->read(buffer, at, order.bytes) : copier->write(at, buffer, order.bytes);
    } catch (const Error& error) {
      log_info(fmt::format("A peer's transfer is refused: {}", error.what()));
      return false;
    }
  } else if (order.kind == Order::Kind::get) {
    std::memcpy(buffer, at, order.bytes);
  } else if (!store_whole<std::uint64_t>(at, buffer, order.bytes) &&
             !store_whole<std::uint32_t>(at, buffer, order.bytes)) {
    std::memcpy(at, buffer, order.bytes);
  }
  return true;
}

Server::Server(Handle worker, std::shared_ptr<Directory> directory, HostCopier* copier)
    : directory_(std::move(directory)), copier_(copier) {
  on_message<Order, &Server::take>(worker, *this);
}

void Server::take(const Order& order, std::span<std::byte> data, Handle sender) {
  if (sender == nullptr) return;
  const bool is_get = order.kind == Order::Kind::get;
  auto reply = std::make_unique<Reply>(Reply{{order.endpoint, order.number, 1}, {}});
  // After one that was refused or lost, none is in turn. So no signal lands without its data.
  std::uint64_t& turn = carried_out_[order.endpoint];
  if (order.number == turn && order.bytes != 0 && order.bytes <= kPieceBytes &&
      data.size() == (is_get ? 0 : order.bytes)) {
    if (is_get) reply->data.resize(order.bytes);
    if (directory_->carry_out(order, is_get ? reply->data.data() : data.data(), copier_)) {
      reply->answer.refused = 0;
      ++turn;
    }
  }
  send_reply(sender, std::move(reply));
}

}  // namespace warpwire::detail::ucx
