// What a missing rank looks like: an error that names it, and no hang. These ranks are threads.
//
//   04_missing_rank
#include <atomic>
#include <cstdio>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

int main() try {
  std::atomic<int> told = 0;
  const auto rank = [&](ww::Communicator& comm) {
    ww::MoeExchange moe(comm, {.num_experts = 8, .top_k = 2, .hidden = 64, .max_tokens = 16});
    if (comm.rank() == 2) return;
    try {
      // Even a rank with no tokens takes part in a dispatch.
      moe.dispatch({}, nullptr);
      comm.synchronize();
    } catch (const ww::PeerError& error) {
      std::printf("%s\n", error.what());
      if (error.ranks() == std::vector{2}) ++told;
      comm.close();
    }
  };
  ww::spawn(rank, 4);
  return told == 3 ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
