#include "support/process.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <list>

#include "bootstrap/environment.hpp"
#include "support/target.hpp"

namespace warpwire::test {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::string contents_of(const detail::Descriptor& file) {
  std::ifstream stream("/proc/self/fd/" + std::to_string(file.get()));
  return {std::istreambuf_iterator<char>(stream), {}};
}

}  // namespace

Process::Process(std::vector<std::string> command, std::vector<std::string> extra_environment)
    : out_(memfd_create("out", MFD_CLOEXEC)), err_(memfd_create("err", MFD_CLOEXEC)) {
  for (char** entry = environ; *entry != nullptr; ++entry) extra_environment.emplace_back(*entry);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // Writers that share a memfd's offset can overwrite each other, unless they append.
  fcntl(out_.get(), F_SETFL, O_APPEND);
  fcntl(err_.get(), F_SETFL, O_APPEND);
  posix_spawn_file_actions_adddup2(&actions, out_.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, err_.get(), STDERR_FILENO);
  errno = posix_spawnp(&id_, command[0].c_str(), &actions, nullptr, pointers_to(command).data(),
                       pointers_to(extra_environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (id_ == 0) detail::throw_system_error("posix_spawnp");
}

Process::~Process() {
  if (id_ == 0) return;
  kill(id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

Outcome Process::wait() {
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  return {WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status), contents_of(out_), contents_of(err_)};
}

std::vector<Outcome> rerun_as_processes(int ranks) {
  const auto& info = *::testing::UnitTest::GetInstance()->current_test_info();
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), "--target=" + under_test().name,
                                   std::string("--gtest_filter=") + info.test_suite_name() + "." + info.name()};
  if (under_test().slow) command.emplace_back("--slow");
  const auto invitation = detail::Invitation::on_this_host();
  std::list<Process> processes;
  for (int rank = 0; rank < ranks; ++rank)
    processes.emplace_back(command, detail::environment_for({invitation, rank, ranks, ""}));
  std::vector<Outcome> outcomes;
  outcomes.reserve(processes.size());
  for (Process& process : processes) outcomes.push_back(process.wait());
  return outcomes;
}

bool is_rank_process() { return detail::setting("WARPWIRE_ID").has_value(); }

}  // namespace warpwire::test
