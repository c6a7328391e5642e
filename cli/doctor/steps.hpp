// The steps of an examination, in their order. Each adds to the report.
#pragma once

#include "doctor/report.hpp"

namespace warpwire::doctor {

void find_runtimes(Report& report);
void read_amd_gpus(Report& report, const std::string& sysfs);
/// Adds NVIDIA's GPUs, and the names and ordinals of AMD's.
void open_devices(Report& report);
void find_nvidia_links(Report& report);
/// On the CPU if no GPU can be used.
void try_paths(Report& report);
void check_amd_traps(Report& report, const std::string& sysfs);
void check_environment(Report& report);

}  // namespace warpwire::doctor
