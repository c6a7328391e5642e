#pragma once

#include "net/transport.hpp"

namespace warpwire::test {

/// A model of the worst network that transport.hpp allows, for CPU ranks that are threads. Between two fences it
/// delivers in any order and after any delay, it reads a source as late as it may, and a get can pass a fence.
/// ThreadSanitizer can follow it, as it cannot follow UCX.
std::unique_ptr<detail::Transport> open_shuffled_network(const detail::TransportChoice& choice);

/// The transport with its fences taken out.
std::unique_ptr<detail::Transport> without_fences(std::unique_ptr<detail::Transport> transport);

}  // namespace warpwire::test
