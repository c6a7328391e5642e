#include "bootstrap/doorman.hpp"

#include <poll.h>

#include "base/log.hpp"

namespace warpwire::detail {
namespace {

constexpr std::size_t kMaxGreetingBytes = 2048;
// Past this many connections that have said nothing yet, the oldest is dropped.
constexpr std::size_t kMaxWaiting = 256;

/// Takes the same time wherever the bytes differ.
bool starts_with_secret(std::string_view bytes, std::string_view secret) {
  if (bytes.size() < secret.size()) return false;
  int difference = 0;
  for (std::size_t i = 0; i < secret.size(); ++i) difference |= bytes[i] ^ secret[i];
  return difference == 0;
}

}  // namespace

bool Doorman::knock(Connection& connection, const std::string& secret, const std::string& greeting,
                    const Deadline& deadline) {
  return connection.send(FrameKind::hello, secret + greeting, deadline);
}

Address Doorman::listen(const Address& address) {
  listeners_.push_back(listen_on(address));
  return Address::local_end_of(listeners_.back().get());
}

std::optional<Doorman::Guest> Doorman::hear_waiting() {
  for (auto it = waiting_.begin(); it != waiting_.end();) {
    const auto frame = it->try_receive(kMaxGreetingBytes);
    if (!frame && !it->ended()) {
      ++it;
      continue;
    }
    Connection connection = std::move(*it);
    it = waiting_.erase(it);
    if (frame && frame->kind == FrameKind::hello && starts_with_secret(frame->bytes, secret_)) {
      return Guest{std::move(connection), frame->bytes.substr(secret_.size())};
    }
    log_info("Dropped a connection that did not have the unique id's secret.");
  }
  return std::nullopt;
}

std::optional<Doorman::Guest> Doorman::next(const Deadline& deadline) {
  while (true) {
    for (const Descriptor& listener : listeners_) {
      if (Connection connection = Connection::accept(listener.get())) waiting_.push_back(std::move(connection));
    }
    if (auto guest = hear_waiting()) return guest;
    if (deadline.passed()) return std::nullopt;
    throw_if_interrupted();
    while (waiting_.size() > kMaxWaiting) waiting_.pop_front();

    std::vector<pollfd> watched;
    watched.reserve(listeners_.size() + waiting_.size());
    for (const Descriptor& listener : listeners_) watched.push_back({listener.get(), POLLIN, 0});
    for (const Connection& connection : waiting_) watched.push_back({connection.socket(), POLLIN, 0});
    poll(watched.data(), watched.size(), deadline.milliseconds_left());
  }
}

}  // namespace warpwire::detail
