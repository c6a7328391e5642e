// Ranks start from their launcher's environment, share a window and read each other's part of it.
//
//   warpwire run -n 4 -- 01_windows        (or under torchrun, mpirun or srun)
#include <cstdio>
#include <warpwire/warpwire.hpp>

namespace ww = warpwire;

int main() try {
  ww::Communicator comm = ww::Communicator::from_env();
  const ww::Window window = comm.allocate(sizeof(int));

  const int mine = 100 + comm.rank();
  comm.copy(window.view().data(), &mine, sizeof mine);
  comm.barrier();

  // A view of a peer's memory is a plain device pointer.
  bool right = true;
  for (const int peer : comm.local_ranks()) {
    int theirs = 0;
    comm.copy(&theirs, window.view(peer).data(), sizeof theirs);
    right = right && theirs == 100 + peer;
  }
  std::printf("rank %d of %d on %s read %zu ranks' values: %s\n", comm.rank(), comm.size(), comm.backend().c_str(),
              comm.local_ranks().size(), right ? "right" : "WRONG");
  return right ? 0 : 1;
} catch (const ww::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
