#pragma once

#include <string>
#include <vector>

#include "base/system.hpp"

namespace warpwire::test {

struct Outcome {
  int status;  ///< The exit status, or minus the signal.
  std::string out;
  std::string err;
};

/// A child process whose output is kept. It is killed if it is not waited for.
class Process {
 public:
  explicit Process(std::vector<std::string> command, std::vector<std::string> extra_environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int id() const { return id_; }
  Outcome wait();

 private:
  detail::Descriptor out_;
  detail::Descriptor err_;
  int id_ = 0;
};

/// Runs the current test again as `ranks` processes, in which `is_rank_process()` is true.
std::vector<Outcome> rerun_as_processes(int ranks);
bool is_rank_process();

}  // namespace warpwire::test
