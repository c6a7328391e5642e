// Start-up from the variables that each launcher sets.
#include "bootstrap/environment.hpp"

#include <fmt/format.h>

#include <list>

#include "support/process.hpp"
#include "support/ranks.hpp"

namespace warpwire::test {
namespace {

/// Runs the benchmark as two ranks. "{}" in a variable stands for the rank.
void expect_job_runs(const std::vector<std::string>& variables) {
  std::list<Process> ranks;
  for (int rank = 0; rank < 2; ++rank) {
    std::vector<std::string> environment;
    environment.reserve(variables.size());
    for (const std::string& variable : variables) environment.push_back(fmt::format(fmt::runtime(variable), rank));
    ranks.emplace_back(
        std::vector<std::string>{WW_PROGRAM_PATH, "bench", "moe", "--backend=cpu", "--hidden=8", "--tokens=1"},
        environment);
  }
  std::string out;
  for (Process& rank : ranks) {
    const Outcome outcome = rank.wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    out += outcome.out;
  }
  expect_mentions(out, {"2 as processes", "exact"});
}

std::string job_number() { return std::to_string(getpid()); }

TEST(FromEnv, Torchrun) {
  expect_job_runs({"RANK={}", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=1",
                   "TORCHELASTIC_RUN_ID=" + job_number()});
}

TEST(FromEnv, TorchrunOnSeveralHostsMeetsBesideItsStore) {
  const int free_port = detail::Invitation::decode(unique_id()).root.port();
  expect_job_runs({"RANK={}", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1",
                   fmt::format("MASTER_PORT={}", free_port - 1)});
}

TEST(FromEnv, OpenMpi) {
  expect_job_runs({"OMPI_COMM_WORLD_RANK={}", "OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_LOCAL_SIZE=2",
                   "PMIX_NAMESPACE=" + job_number()});
}

TEST(FromEnv, OpenMpiOnSeveralHostsMeetsWhereItIsTold) {
  expect_job_runs({"OMPI_COMM_WORLD_RANK={}", "OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_LOCAL_SIZE=1",
                   "WARPWIRE_ROOT=" + detail::Invitation::decode(unique_id()).root.describe()});
}

TEST(FromEnv, Mpich) { expect_job_runs({"PMI_RANK={}", "PMI_SIZE=2", "MPI_LOCALNRANKS=2"}); }

TEST(FromEnv, Srun) {
  expect_job_runs({"SLURM_PROCID={}", "PMI_RANK={}", "PMI_SIZE=2", "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NUM_NODES=1",
                   "SLURM_JOB_ID=" + job_number()});
}

TEST(FromEnv, SrunOnSeveralHostsMeetsOnTheFirst) {
  const ScopedSetting rank("SLURM_PROCID", "1");
  const ScopedSetting size("SLURM_STEP_NUM_TASKS", "2");
  const ScopedSetting nodes("SLURM_STEP_NODELIST", "127.0.0.[5-6]");
  EXPECT_TRUE(detail::place_from_environment().invitation.root.describe().starts_with("127.0.0.5:2"));
  EXPECT_EQ(detail::first_slurm_host("gpu[07-09,12],cpu1"), "gpu07");
  EXPECT_EQ(detail::first_slurm_host("r[1,3]n[4-5]x"), "r1n4x");
  EXPECT_EQ(detail::first_slurm_host("a,b[1-2]"), "a");
}

TEST(FromEnv, WhatIsMissingOrWrongIsNamed) {
  const auto start = [] { Communicator::from_env(); };
  expect_error<InvalidArgument>(start, {"warpwire run", "torchrun"});
  const ScopedSetting rank("OMPI_COMM_WORLD_RANK", "0");
  const ScopedSetting size("OMPI_COMM_WORLD_SIZE", "4");
  expect_error<InvalidArgument>(start, {"WARPWIRE_ROOT=HOST:PORT"});
  const ScopedSetting root("WARPWIRE_ROOT", "127.0.0.1:http");
  expect_error<InvalidArgument>(start, {"\"http\" in WARPWIRE_ROOT"});
  const ScopedSetting wrong("OMPI_COMM_WORLD_SIZE", "four");
  expect_error<InvalidArgument>(start, {"OMPI_COMM_WORLD_SIZE=\"four\""});
}

}  // namespace
}  // namespace warpwire::test
