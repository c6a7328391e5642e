#include "bootstrap/environment.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <charconv>

#include "base/system.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {
namespace {

struct Launcher {
  const char* rank;
  const char* size;
  const char* host_size;           ///< The ranks on this host, where the launcher tells.
  std::array<const char*, 4> job;  ///< Together these tell one job from another.
};

// A launcher that runs inside another comes before it.
constexpr std::array<Launcher, 5> kLaunchers{{
    {"WARPWIRE_RANK", "WARPWIRE_SIZE", nullptr, {}},
    {"RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

const Launcher* find_launcher() {
  for (const Launcher& launcher : kLaunchers) {
    // srun sets PMI_RANK too, and then its own variables say more.
    if (launcher.rank == std::string_view("PMI_RANK") && !setting(launcher.host_size)) continue;
    if (setting(launcher.rank) && setting(launcher.size)) return &launcher;
  }
  return nullptr;
}

/// Spreads text over `count` bytes. It keeps jobs apart, and hides nothing that the text does not.
std::string digest(const std::string& text, std::size_t count) {
  std::string bytes;
  for (std::uint64_t state = 0xcbf29ce484222325; bytes.size() < count; bytes += static_cast<char>(state >> 40)) {
    for (const char c : text + '.') state = (state ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  }
  return bytes;
}

int parse_port(std::string_view text, std::string_view origin) {
  int port = 0;
  const auto result = std::from_chars(text.begin(), text.end(), port);
  if (result.ptr != text.end() || port < 1 || port > 65534) {
    throw InvalidArgument(fmt::format("from_env: \"{}\" in {} is not a port from 1 to 65534.", text, origin));
  }
  return port;
}

Address root_across_hosts(const std::string& job) {
  if (const auto root = setting("WARPWIRE_ROOT")) {
    const std::size_t colon = root->rfind(':');
    if (colon == std::string::npos) {
      throw InvalidArgument(fmt::format("from_env: WARPWIRE_ROOT=\"{}\" is not HOST:PORT.", *root));
    }
    std::string host = root->substr(0, colon);
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    return Address::resolve(host, parse_port(root->substr(colon + 1), "WARPWIRE_ROOT"));
  }
  if (const auto host = setting("MASTER_ADDR"), port = setting("MASTER_PORT"); host && port) {
    // torch's own store has MASTER_PORT.
    return Address::resolve(*host, parse_port(*port, "MASTER_PORT") + 1);
  }
  if (const auto nodes = setting("SLURM_STEP_NODELIST")) {
    const std::string bytes = digest(job, 2);
    const int offset = (static_cast<unsigned char>(bytes[0]) * 256 + static_cast<unsigned char>(bytes[1])) % 10000;
    return Address::resolve(first_slurm_host(*nodes), 20000 + offset);
  }
  throw InvalidArgument(
      "from_env: this job spans hosts, and its launcher does not say where rank 0 is. Set WARPWIRE_ROOT=HOST:PORT on "
      "every rank (mpirun -x WARPWIRE_ROOT=...), with rank 0's host and a free port.");
}

Invitation invitation_from_job(const Launcher& launcher, int size) {
  std::string job = fmt::format("{} {}", launcher.rank, setting("WARPWIRE_SECRET").value_or(""));
  for (const char* name : launcher.job) {
    if (name != nullptr) job += " " + setting(name).value_or("");
  }
  const bool one_host = size == 1 || (launcher.host_size != nullptr ? integer_setting(launcher.host_size) == size
                                                                    : integer_setting("SLURM_STEP_NUM_NODES") == 1);
  const std::string secret = digest("secret " + job, Invitation::kSecretBytes);
  if (!one_host || setting("WARPWIRE_ROOT")) return {root_across_hosts(job), secret, true};
  // MPICH's launcher names no job, but its ranks on one host are siblings.
  if (launcher.job[0] == nullptr) job += fmt::format(" {}", getppid());
  return {Address::unix_socket("warpwire-" + to_hex(digest(fmt::format("{} {}", geteuid(), job), 12))), secret};
}

Invitation invitation_from_hex(const std::string& text) {
  UniqueId id{};
  for (std::size_t i = 0; i < id.size() && 2 * i + 2 <= text.size(); ++i) {
    unsigned char byte = 0;
    std::from_chars(text.data() + 2 * i, text.data() + 2 * i + 2, byte, 16);
    id[i] = std::byte{byte};
  }
  return Invitation::decode(id);
}

}  // namespace

bool started_by_launcher() { return find_launcher() != nullptr; }

JobPlace place_from_environment() {
  const Launcher* launcher = find_launcher();
  if (launcher == nullptr) {
    throw InvalidArgument(
        "from_env: no launcher's variables are set. Start this program with `warpwire run -n RANKS -- PROGRAM`, "
        "torchrun, mpirun or srun.");
  }
  const int size = integer_setting(launcher->size).value_or(0);
  const auto id = setting("WARPWIRE_ID");
  return {id && launcher == kLaunchers.data() ? invitation_from_hex(*id) : invitation_from_job(*launcher, size),
          integer_setting(launcher->rank).value_or(0), size, setting("WARPWIRE_NODE").value_or("")};
}

std::vector<std::string> environment_for(const JobPlace& place) {
  const UniqueId id = place.invitation.encode();
  return {"WARPWIRE_ID=" + to_hex({reinterpret_cast<const char*>(id.data()), id.size()}),
          fmt::format("WARPWIRE_RANK={}", place.rank), fmt::format("WARPWIRE_SIZE={}", place.size),
          "WARPWIRE_NODE=" + place.node_label};
}

std::string pretended_node(int rank, int size, int nodes) {
  if (nodes < 1 || size % nodes != 0) {
    throw InvalidArgument(fmt::format("{} ranks cannot be dealt into {} nodes of equal size.", size, nodes));
  }
  return nodes == 1 ? "" : fmt::format("node{}", rank / (size / nodes));
}

std::string first_slurm_host(const std::string& node_list) {
  std::string host;
  for (std::size_t at = 0; at < node_list.size() && node_list[at] != ','; ++at) {
    if (node_list[at] != '[') {
      host += node_list[at];
      continue;
    }
    host += node_list.substr(at + 1, node_list.find_first_of("-,]", at) - at - 1);
    at = std::min(node_list.find(']', at), node_list.size());
  }
  return host;
}

}  // namespace warpwire::detail
