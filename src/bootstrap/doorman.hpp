#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/connection.hpp"

namespace warpwire::detail {

/// Accepts connections, and lets in only those whose first frame starts with the secret. Strangers are dropped,
/// and a silent one holds up nobody.
class Doorman {
 public:
  struct Guest {
    Connection connection;
    std::string greeting;  ///< The rest of the first frame.
  };

  /// What a guest sends first.
  static bool knock(Connection& connection, const std::string& secret, const std::string& greeting,
                    const Deadline& deadline);

  explicit Doorman(std::string secret) : secret_(std::move(secret)) {}

  /// Returns the address with its port filled in.
  Address listen(const Address& address);
  /// Nothing, once the deadline has passed.
  std::optional<Guest> next(const Deadline& deadline);

 private:
  std::optional<Guest> hear_waiting();

  std::string secret_;
  std::vector<Descriptor> listeners_;
  std::list<Connection> waiting_;
};

}  // namespace warpwire::detail
