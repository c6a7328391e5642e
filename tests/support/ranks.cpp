#include "support/ranks.hpp"

#include "bootstrap/environment.hpp"
#include "support/process.hpp"
#include "support/shuffled_network.hpp"

namespace warpwire::test {
namespace {

/// All processes, under --rank-per-process.
Communicator& everyone() {
  static Communicator comm =
      Communicator::from_env({.backend = "cpu", .timeout = 600, .network = {.connections = Connections::none}});
  return comm;
}

/// Which rank of a test this process is. The launcher's nodes take turns.
int own_rank() {
  const detail::Seat seat = detail::state_of(everyone())->membership().seats[everyone().rank()];
  return seat.index * static_cast<int>(everyone().nodes().size()) + seat.node;
}

}  // namespace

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
  if (under_test().spans_nodes) setup.options.node = std::to_string(under_test().node_of(rank, size));
  if (under_test().shuffled && !is_rank_process()) setup.open_transport = open_shuffled_network;
  if (under_test().has_gpu_backend() && options.path == Path::network)
    setup.options.network.connections = Connections::all;
  if (options.customise) options.customise(setup);
  return Communicator(detail::CommState::create(setup));
}

detail::Invitation new_invitation() {
  if (!under_test().rank_per_process) return detail::Invitation::on_this_host();
  const auto proposals = detail::state_of(everyone())->agree("new_invitation", "", [] {
    if (everyone().rank() != 0) return detail::Contribution{};
    const UniqueId id = everyone().nodes().size() > 1 ? unique_id() : detail::Invitation::on_this_host().encode();
    return detail::Contribution{{reinterpret_cast<const char*>(id.data()), id.size()}};
  });
  UniqueId id{};
  proposals[0].bytes.copy(reinterpret_cast<char*>(id.data()), id.size());
  return detail::Invitation::decode(id);
}

void on_ranks(int size, const std::function<void(Communicator&)>& body, const RankOptions& options) {
  const auto invitation = new_invitation();
  const auto run_rank = [&](int rank) {
    Communicator comm = connect(invitation, rank, size, options);
    body(comm);
  };
  if (!under_test().rank_per_process) return in_threads(size, run_rank);

  ASSERT_LE(size, everyone().size());
  if (own_rank() < size) in_threads(1, [&](int) { run_rank(own_rank()); });
  everyone().barrier();
}

std::vector<Path> paths_under_test() {
  if (under_test().spans_nodes) return {Path::automatic, Path::network};
  return {Path::direct, Path::copy_engine, Path::network};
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
