#pragma once

#include <string>
#include <vector>

#include "bootstrap/connection.hpp"
#include "bootstrap/invitation.hpp"

namespace warpwire::detail {

/// How to reach a rank while the ranks connect.
struct Contact {
  std::string host;
  std::string node;    ///< The rank's label, or else its host.
  Address on_host;     ///< Used within a node, since it can pass descriptors.
  Address on_network;  ///< Empty if the invitation keeps to one host.
};

struct Roster {
  std::vector<Contact> contacts;
  std::vector<Connection> connections;  ///< To every other rank.
};

struct Attendee {
  int rank;
  int size;
  std::string node_label;
  double timeout;
  std::string interface{};  ///< To listen on, if the user has named one.
};

/// Ranks report to rank 0, which tells them of each other; then every pair connects. After that rank 0 has no
/// special part.
Roster rendezvous(const Invitation& invitation, const Attendee& me);

}  // namespace warpwire::detail
