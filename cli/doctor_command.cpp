#include <algorithm>
#include <cstdio>

#include "commands.hpp"
#include "doctor/report.hpp"

namespace warpwire::cli {

ExitStatus DoctorCommand::execute() const {
  const doctor::Report report = doctor::examine(sysfs_root);
  std::fputs((json ? as_json(report) : as_text(report)).c_str(), stdout);
  const bool all_work = std::ranges::all_of(report.trials, [](const auto& trial) { return trial.trouble.empty(); });
  return all_work ? kSuccess : kFailedRun;
}

}  // namespace warpwire::cli
