// What a launcher tells the processes that it starts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/invitation.hpp"

namespace warpwire::detail {

struct JobPlace {
  Invitation invitation;
  int rank;
  int size;
  std::string node_label;
};

/// Whether `warpwire run`, torchrun, mpirun or srun started this process.
bool started_by_launcher();

/// Throws InvalidArgument if none did, or if its variables do not say where rank 0 is.
JobPlace place_from_environment();

/// The "NAME=value" entries from which `place_from_environment` reads `place`.
std::vector<std::string> environment_for(const JobPlace& place);

/// The label of a rank when `size` ranks are dealt, in equal runs, into `nodes` pretended nodes.
std::string pretended_node(int rank, int size, int nodes);

/// "gpu07" from "gpu[07-09,12],cpu1".
std::string first_slurm_host(const std::string& node_list);

}  // namespace warpwire::detail
