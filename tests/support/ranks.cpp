#include "support/ranks.hpp"

#include "bootstrap/environment.hpp"

namespace warpwire::test {

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&body, rank] {
      SCOPED_TRACE("rank " + std::to_string(rank));
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

Communicator connect(const detail::Invitation& invitation, int rank, int size, const RankOptions& options) {
  detail::CommSetup setup{
      invitation, rank, size, {.timeout = options.timeout}, [](const detail::BackendChoice& choice) {
        return under_test().make_backend(choice);
      }};
  if (options.customise) options.customise(setup);
  return Communicator(detail::CommState::create(setup));
}

detail::Invitation new_invitation() {
  if (!under_test().rank_per_process) return detail::Invitation::on_this_host();
  // All processes make the same calls, so a count names the same meeting in each.
  static int count = 0;
  detail::Invitation invitation = detail::place_from_environment().invitation;
  invitation.root = detail::Address::from_bytes(std::string(invitation.root.bytes()) + "-" + std::to_string(++count));
  return invitation;
}

void on_ranks(int size, const std::function<void(Communicator&)>& body, const RankOptions& options) {
  const auto invitation = new_invitation();
  const auto run_rank = [&](int rank) {
    Communicator comm = connect(invitation, rank, size, options);
    body(comm);
  };
  if (!under_test().rank_per_process) return in_threads(size, run_rank);

  static Communicator everyone = Communicator::from_env({.backend = "cpu", .timeout = 600});
  ASSERT_LE(size, everyone.size());
  if (everyone.rank() < size) in_threads(1, [&](int) { run_rank(everyone.rank()); });
  everyone.barrier();
}

void expect_mentions(const std::string& text, const std::vector<std::string>& phrases) {
  for (const std::string& phrase : phrases) {
    EXPECT_NE(text.find(phrase), std::string::npos) << '"' << phrase << "\" is missing from: " << text;
  }
}

void expect_peer_error(const std::function<void()>& call, const std::vector<int>& ranks,
                       const std::vector<std::string>& phrases) {
  if (const auto error = expect_error<PeerError>(call, phrases)) {
    EXPECT_EQ(error->ranks(), ranks) << error->what();
  }
}

double seconds_taken(const std::function<void()>& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void sleep_seconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

ScopedSetting::ScopedSetting(std::string name, const std::string& value)
    : name_(std::move(name)), previous_(detail::setting(name_.c_str())) {
  setenv(name_.c_str(), value.c_str(), 1);
}

ScopedSetting::~ScopedSetting() { previous_ ? setenv(name_.c_str(), previous_->c_str(), 1) : unsetenv(name_.c_str()); }

}  // namespace warpwire::test
