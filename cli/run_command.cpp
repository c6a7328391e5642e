// `warpwire run`: starts the ranks, and leaves none behind.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <map>
#include <set>
#include <thread>

#include "base/deadline.hpp"
#include "base/system.hpp"
#include "bootstrap/environment.hpp"
#include "commands.hpp"
#include "warpwire/error.hpp"

namespace warpwire::cli {
namespace {

// After a failure, the other ranks first get time to report it, and then to answer SIGTERM.
constexpr double kSecondsToReport = 0.25;
constexpr double kSecondsToEnd = 2.0;

class Job {
 public:
  Job() {
    sigemptyset(&watched_);
    for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) sigaddset(&watched_, signal);
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched_, &original_mask_);
    // The processes that a rank starts come to us when it dies, so they can be ended too.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { end_all(); }

  void start(const detail::JobPlace& place, std::vector<std::string> command) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) detail::throw_system_error("pipe2");
    const detail::Descriptor from_child(ends[0]);
    const pid_t parent = getpid();
    const pid_t child = fork();
    if (child == 0) become_rank(place, command, parent, ends[1]);
    close(ends[1]);
    if (child < 0) detail::throw_system_error("fork");
    ranks_[child] = place.rank;
    if (int code = 0; read(from_child.get(), &code, sizeof code) == sizeof code) {
      throw WrongCall(fmt::format("cannot run \"{}\" ({}).", command[0], detail::describe_errno(code)));
    }
  }

  /// Waits until every rank has succeeded, one has failed, or a signal asks us to stop.
  bool succeeds() {
    while (!ranks_.empty()) {
      int signal = 0;
      sigwait(&watched_, &signal);
      if (signal != SIGCHLD) return false;
      if (const auto failure = reap()) {
        fmt::print(stderr, "warpwire: {}; ending the other ranks.\n", *failure);
        for (const detail::Deadline deadline(kSecondsToReport); !ranks_.empty() && !deadline.passed(); reap()) pause();
        return false;
      }
    }
    return true;
  }

 private:
  [[noreturn]] void become_rank(const detail::JobPlace& place, std::vector<std::string>& command, pid_t parent,
                                int error_pipe) const {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(kFailedRun);
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
    if (const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC); place.rank != 0 && nothing >= 0)
      dup2(nothing, STDIN_FILENO);
    std::vector<std::string> variables = detail::environment_for(place);
    for (std::string& variable : variables) putenv(variable.data());
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (std::string& argument : command) arguments.push_back(argument.data());
    arguments.push_back(nullptr);
    execvp(arguments[0], arguments.data());
    const int code = errno;
    [[maybe_unused]] const ssize_t written = write(error_pipe, &code, sizeof code);
    _exit(kFailedRun);
  }

  /// Collects the children that have ended, and describes the first rank among them that failed.
  std::optional<std::string> reap() {
    std::optional<std::string> failure;
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto rank = ranks_.extract(child);
      if (!rank || status == 0 || failure) continue;
      failure = WIFSIGNALED(status) ? fmt::format("rank {} was ended by signal {} ({})", rank.mapped(),
                                                  WTERMSIG(status), strsignal(WTERMSIG(status)))
                                    : fmt::format("rank {} exited with status {}", rank.mapped(), WEXITSTATUS(status));
    }
    return failure;
  }

  std::set<pid_t> children() const {
    std::set<pid_t> found;
    std::ifstream list(fmt::format("/proc/self/task/{}/children", getpid()));
    for (pid_t child = 0; list >> child;) found.insert(child);
    for (const auto& [child, rank] : ranks_) found.insert(child);
    return found;
  }

  void end_all() {
    const detail::Deadline patience(kSecondsToEnd);
    std::set<pid_t> asked;
    for (reap(); !children().empty(); reap()) {
      for (const pid_t child : children()) {
        if (asked.insert(child).second || patience.passed()) kill(child, patience.passed() ? SIGKILL : SIGTERM);
      }
      pause();
    }
  }

  static void pause() { std::this_thread::sleep_for(std::chrono::milliseconds(5)); }

  sigset_t watched_{};
  sigset_t original_mask_{};
  std::map<pid_t, int> ranks_;
};

}  // namespace

ExitStatus RunCommand::execute() const {
  checking([&] { detail::pretended_node(0, ranks, nodes); });
  const auto invitation = detail::Invitation::on_this_host();
  Job job;
  for (int rank = 0; rank < ranks; ++rank) {
    job.start({invitation, rank, ranks, detail::pretended_node(rank, ranks, nodes)}, command);
  }
  return job.succeeds() ? kSuccess : kFailedRun;
}

}  // namespace warpwire::cli
