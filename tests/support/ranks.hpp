// Runs a test's body on several ranks, and says what they should throw.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <thread>

#include "comm/comm_state.hpp"
#include "support/target.hpp"
#include "warpwire/warpwire.hpp"

namespace warpwire::test {

struct RankOptions {
  double timeout = under_test().slow ? 60 : 20;
  /// May change a rank's setup before it connects.
  std::function<void(detail::CommSetup&)> customise{};
  /// One that the test takes. On a GPU, the network has to be asked for at the start.
  Path path = Path::automatic;
};

/// Each rank is a thread. An exception that leaves `body` fails the test.
void in_threads(int count, const std::function<void(int)>& body);
Communicator connect(const detail::Invitation& invitation, int rank, int size, const RankOptions& options = {});
detail::Invitation new_invitation();
/// Ranks are threads, unless the suite runs with --rank-per-process.
void on_ranks(int size, const std::function<void(Communicator&)>& body, const RankOptions& options = {});

/// The paths that reach every rank of a test.
std::vector<Path> paths_under_test();

inline detail::Backend& backend_of(const Communicator& comm) { return detail::state_of(comm)->backend(); }

void expect_mentions(const std::string& text, const std::vector<std::string>& phrases);

/// `call` must throw exactly an E that mentions all the phrases.
template <class E>
std::optional<E> expect_error(const std::function<void()>& call, const std::vector<std::string>& phrases) {
  try {
    call();
    ADD_FAILURE() << "Nothing was thrown. Expected: " << ::testing::PrintToString(phrases);
  } catch (const Error& error) {
    expect_mentions(error.what(), phrases);
    if (typeid(error) == typeid(E)) return static_cast<const E&>(error);
    ADD_FAILURE() << "The wrong class, " << typeid(error).name() << ", was thrown: " << error.what();
  }
  return std::nullopt;
}

void expect_peer_error(const std::function<void()>& call, const std::vector<int>& ranks,
                       const std::vector<std::string>& phrases);

double seconds_taken(const std::function<void()>& call);
void sleep_seconds(double seconds);

/// Sets an environment variable for a scope. Only use it while no rank runs.
class ScopedSetting {
 public:
  ScopedSetting(std::string name, const std::string& value);
  ScopedSetting(const ScopedSetting&) = delete;
  ScopedSetting& operator=(const ScopedSetting&) = delete;
  ~ScopedSetting();

 private:
  std::string name_;
  std::optional<std::string> previous_;
};

}  // namespace warpwire::test
