#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace warpwire {

/// The base of all that the library throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad value, shape, dtype or handle, or ranks that disagree.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A backend, path or feature that this build or machine lacks.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// More bytes were needed than were free. The message gives both.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// More rows are bound for a rank than it has room for.
class CapacityExceeded : public Error {
 public:
  using Error::Error;
};

/// Peers died, timed out or reported a failure.
class PeerError : public Error {
 public:
  PeerError(const std::string& message, std::vector<int> ranks) : Error(message), ranks_(std::move(ranks)) {}

  /// The ranks at fault, in rising order.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

}  // namespace warpwire
