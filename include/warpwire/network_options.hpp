// How a communicator uses the network. docs/network.md has the details.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace warpwire {

/// Which peers the network path may reach. A connection is made when it is first used.
enum class Connections {
  all,    ///< This rank and its own node too.
  nodes,  ///< The ranks of other nodes.
  rail,   ///< On each other node, the ranks that an exchange or a collective talks to: those of its own local index.
  none,
};

std::string_view connections_name(Connections connections);

/// What is not set here comes from the variable that is named beside it.
struct NetworkOptions {
  /// The same on every rank. By default all, and a missing UCX is then an error only once the path is used. GPUs that
  /// are all on one node have the path only if it is set to all. WARPWIRE_CONNECTIONS
  std::optional<Connections> connections{};
  /// The cards to choose from, such as "mlx5_0" or "eth0". A rank takes the one nearest to its GPU, and "eth0+eth1" is
  /// two interfaces that it uses together. WARPWIRE_NET_DEVICES
  std::vector<std::string> devices{};
  std::optional<int> service_level{};  ///< 0 to 15. WARPWIRE_SERVICE_LEVEL
  std::optional<int> traffic_class{};  ///< 0 to 255. WARPWIRE_TRAFFIC_CLASS
  /// For the rendezvous, the control connections, and data where there is no RDMA card. WARPWIRE_INTERFACE
  std::string interface{};
  /// The peers are dealt out among so many threads, by default 1. WARPWIRE_PROXY_THREADS
  std::optional<int> proxy_threads{};
};

}  // namespace warpwire
