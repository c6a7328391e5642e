#include <csignal>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "bench/patterns.hpp"
#include "support/process.hpp"
#include "support/ranks.hpp"

namespace warpwire::test {
namespace {

Outcome run_warpwire(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), WW_PROGRAM_PATH);
  return Process(arguments).wait();
}

struct TemporaryFile {
  explicit TemporaryFile(const std::string& contents) { std::ofstream(path) << contents; }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { std::filesystem::remove(path); }

  std::string path = std::filesystem::temp_directory_path() / ("warpwire " + detail::to_hex(detail::random_bytes(8)));
};

TEST(BenchMoe, JsonHasItsFieldsForThreadsAndProcesses) {
  // Experts 0 and 1 are on rank 0, and 2 and 3 on rank 1, so these five tokens make seven rows.
  const TemporaryFile log(
      "{\"type\": \"meta\"}\n{\"topk_ids\": [0, 1]}\n{\"topk_ids\": [0, 3]}\n{\"topk_ids\": [2, -1]}\n"
      "{\"topk_ids\": [3, 1]}\n{\"topk_ids\": [2, 2]}\n");
  // The floor has no synchronisation, so its rounds race. Threads, which a race detector sees, get one round.
  for (const auto& [last, tokens] : {std::pair("--threads", "3,4,50"), {"--layout=tokens", "1,2,50"}}) {
    const Outcome outcome =
        run_warpwire({"bench", "moe", "--backend", "cpu", "--ranks", "2", "--experts", "4", "--top-k", "2", "--hidden",
                      "100", "--tokens", tokens, "--routing", log.path, "--json", last});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(outcome.err, "");
    const auto report = nlohmann::json::parse(outcome.out);
    EXPECT_EQ(report.at("backend"), "cpu");
    EXPECT_EQ(report.at("ranks"), 2);
    EXPECT_NE(report.at("device"), "");
    ASSERT_EQ(report.at("results").size(), 3);
    EXPECT_EQ(report["results"][2].at("tokens"), 50);
    for (const auto& result : report["results"]) {
      EXPECT_EQ(result.at("rows"), 7);
      EXPECT_EQ(result.at("verified"), true);
      for (const char* time : {"dispatch_us", "combine_us", "round_trip_us", "floor_us"}) EXPECT_GT(result.at(time), 0);
    }
  }
}

TEST(BenchMoe, TheExpertLayoutsAreExactInHalvesAndWhenQuantising) {
  for (const char* layout : {"--layout=experts", "--layout=experts_padded"}) {
    const Outcome outcome =
        run_warpwire({"bench", "moe", "--backend=cpu", "--ranks=2", "--experts=7", "--top-k=3", "--hidden=300",
                      "--tokens=5", layout, "--halves", "--quantize", "--copy-in", "--tail", "--json"});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const auto result = nlohmann::json::parse(outcome.out).at("results").at(0);
    EXPECT_EQ(result.at("rows"), 30);
    EXPECT_EQ(result.at("verified"), true);
    for (const char* time : {"halves_us", "quantized_apart_us", "copied_in_us", "single_median_us", "floor_us"})
      EXPECT_GT(result.at(time), 0);
    EXPECT_GE(result.at("single_p99_us"), result.at("single_median_us"));
  }
}

TEST(BenchMoe, EveryPresetAndDtypeIsExact) {
  const std::vector<std::array<std::string, 3>> runs{
      {"deepseek-v3", "fp8", "256 experts, top-8, hidden 7168"}, {"kimi-k2", "bf16", "384 experts, top-8, hidden 7168"},
      {"qwen3-235b", "f16", "128 experts, top-8, hidden 4096"},  {"mixtral", "f32", "8 experts, top-2, hidden 4096"},
      {"olmoe", "fp8", "64 experts, top-8, hidden 2048"},        {"gpt-oss", "fp4", "128 experts, top-4, hidden 2880"}};
  for (const auto& [model, dtype, shape] : runs) {
    const Outcome outcome =
        run_warpwire({"bench", "moe", "--backend=cpu", "--ranks=2", "--tokens=2", "--model", model, "--dtype", dtype});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    expect_mentions(outcome.out, {shape, dtype, "exact"});
  }
}

TEST(BenchChannel, EveryPathAndCompletionIsExactAtEachSize) {
  for (const char* verb : {"put", "get"}) {
    for (const auto& [path, name] : {std::pair("lsa", "direct"), {"sdma", "copy_engine"}}) {
      for (const char* manner : {"-Cquiet", "-Csignal", "-aCsignal", "-aA3"}) {
        const Outcome outcome =
            run_warpwire({"bench", verb, "--backend=cpu", "--threads", "--json", "-t", path, manner, "-s", "warp", "-b",
                          "7",     "-e", "100K",          "-f",        "100",    "-n", "3",  "-w",   "1"});
        ASSERT_EQ(outcome.status, 0) << verb << ' ' << path << ' ' << manner << ": " << outcome.err;
        const auto report = nlohmann::json::parse(outcome.out);
        EXPECT_EQ(report.at("path"), name);
        ASSERT_EQ(report.at("results").size(), 3);
        EXPECT_EQ(report["results"][2].at("bytes"), 70000);
        EXPECT_GT(report["results"][2].at("gigabytes_per_second"), 0);
        for (const auto& result : report["results"]) EXPECT_EQ(result.at("verified"), true);
      }
    }
  }
}

TEST(BenchChannel, ProcessesPrintATable) {
  const Outcome barrier = run_warpwire({"bench", "barrier", "--backend=cpu", "--ranks=3", "-n", "20"});
  EXPECT_EQ(barrier.status, 0) << barrier.err;
  expect_mentions(barrier.out, {"barrier by a block", "3 ranks", "exact"});
  const Outcome put =
      run_warpwire({"bench", "put", "--backend=cpu", "--ranks=3", "-C", "signal", "-e", "8", "-n", "5"});
  EXPECT_EQ(put.status, 0) << put.err;
  expect_mentions(put.out, {"half of a put and its answer", "exact"});
}

TEST(BenchChannel, AWrongCallGivesTheValues) {
  for (const auto& [flag, phrase] : {std::pair("-b1G", "1073741824"),
                                     {"-e2G", "2147483648"},
                                     {"-f1", "--factor"},
                                     {"-tpcie", "pcie"},
                                     {"--ranks=1", "2 ranks"}}) {
    const Outcome outcome = run_warpwire({"bench", "put", "--backend=cpu", flag});
    EXPECT_EQ(outcome.status, 2) << flag;
    expect_mentions(outcome.err, {phrase});
  }
}

TEST(BenchNetwork, EachBenchmarkIsExactBetweenNodesAndTransfersWithinOne) {
  const std::vector<std::vector<std::string>> calls{
      {"put", "-t", "ibgda", "-e1K", "-C", "signal"},
      {"get", "--nodes=2", "-e1K"},
      {"barrier", "--nodes=2", "--ranks=4", "-n20"},
      {"all-reduce", "--nodes=2", "--ranks=4", "-b1K", "-e256K", "-f256", "-n2"},
      {"moe", "--nodes=2", "--ranks=4", "--hidden=256", "--tokens=9", "--layout=experts", "--quantize", "--halves"}};
  for (std::vector<std::string> call : calls) {
    call.insert(call.begin(), "bench");
    call.insert(call.end(), {"--backend=cpu", "--json"});
    const Outcome outcome = run_warpwire(call);
    ASSERT_EQ(outcome.status, 0) << call[1] << ": " << outcome.err;
    const auto report = nlohmann::json::parse(outcome.out);
    EXPECT_EQ(report.value("path", "network"), "network");
    EXPECT_EQ(report.at("results").back().at("verified"), true);
  }
}

TEST(BenchNetwork, WithoutUcxOnlyTheNetworkPathIsRefused) {
  const auto run = [](const char* flag) {
    return Process({WW_PROGRAM_PATH, "bench", "put", "--backend=cpu", "--threads", "-e8", flag},
                   {"WARPWIRE_UCX=/nowhere"})
        .wait();
  };
  EXPECT_EQ(run("--nodes=1").status, 0);
  const Outcome refused = run("--nodes=2");
  EXPECT_EQ(refused.status, 1);
  expect_mentions(refused.err, {"needs UCX 1.22", "/nowhere/lib/libucp.so.0", "conda-forge"});
}

TEST(BenchCollective, EachIsExactAtEachSize) {
  for (const auto& [name, path] : {std::pair("all-reduce", "direct"),
                                   {"reduce-scatter", "direct"},
                                   {"all-gather", "lsa"},
                                   {"all-gather", "sdma"},
                                   {"all-to-all", "copy_engine"}}) {
    const Outcome outcome = run_warpwire({"bench", name, "--backend=cpu", "--threads", "--ranks=3", "--json", "-t",
                                          path, "-b", "30", "-e", "300K", "-f", "100", "-n", "2", "-w", "1"});
    ASSERT_EQ(outcome.status, 0) << name << ' ' << path << ": " << outcome.err;
    const auto results = nlohmann::json::parse(outcome.out).at("results");
    ASSERT_EQ(results.size(), 3);
    EXPECT_EQ(results[2].at("bytes"), 300000);
    EXPECT_GT(results[2].at("window_gigabytes_per_second"), 0);
    for (const auto& result : results) EXPECT_EQ(result.at("verified"), true);
  }
  const Outcome table = run_warpwire({"bench", "all-reduce", "--backend=cpu", "--ranks=2", "-e", "1K"});
  EXPECT_EQ(table.status, 0) << table.err;
  expect_mentions(table.out, {"all_reduce of bf16 by 2 ranks", "1024", "exact"});
}

TEST(BenchCollective, SizesAreWholeElementsAndNeitherRepeatNorPassTheLast) {
  const Outcome outcome = run_warpwire({"bench", "all-gather", "--backend=cpu", "--threads", "--ranks=3", "--json",
                                        "-b", "1", "-e", "16", "-f", "2", "-n", "1"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto report = nlohmann::json::parse(outcome.out);
  std::vector<int> sizes;
  for (const auto& result : report.at("results")) sizes.push_back(result.at("bytes"));
  EXPECT_EQ(sizes, (std::vector{6, 12}));
}

TEST(BenchMoe, ItsCheckFindsOneWrongBit) {
  on_ranks(1, [](Communicator& comm) {
    bench::Patterns patterns(comm, 3);
    const View rows = comm.allocate_local(300);
    std::uint64_t wrong = 0;
    for (const bench::Pattern pattern : {bench::Pattern::bytes, bench::Pattern::bf16}) {
      patterns.fill({rows.data(), 100}, pattern, {5, 7, 9});
      patterns.check({rows.data(), 100}, pattern, {5, 7, 9});
      EXPECT_EQ(patterns.wrong_elements(), wrong);
      rows.data<char>()[298] ^= 1;
      patterns.check({rows.data(), 100}, pattern, {5, 7, 9});
      EXPECT_EQ(patterns.wrong_elements(), ++wrong);
    }
  });
}

TEST(CommandLine, AWrongCallEndsWithTwoAndSaysWhatIsWrong) {
  const TemporaryFile log("\n{\"topk_ids\": [1]}\n");
  const std::vector<std::pair<std::vector<std::string>, std::string>> calls{
      {{}, "subcommand"},
      {{"bench", "moe", "--model", "gpt-9"}, "gpt-9"},
      {{"bench", "moe", "--tokens", "4,0"}, "--tokens: Value 0"},
      {{"bench", "moe", "--ranks", "73"}, "ranks=73"},
      {{"bench", "moe", "--quantize", "--dtype", "bf16"}, "--quantize"},
      {{"bench", "moe", "--top-k", "33"}, "top_k=33"},
      {{"bench", "moe", "--experts", "4"}, "8 distinct experts"},
      {{"bench", "moe", "--nodes", "3"}, "3 nodes"},
      {{"bench", "moe", "--routing", log.path}, "line 2"},
      {{"bench", "moe", "--routing", log.path + "x"}, "ENOENT"},
      {{"bench", "moe", "--routing", ""}, "--routing"},
      {{"bench", "all-reduce", "-t", "sdma"}, "cannot sum"},
      {{"bench", "all-gather", "-b", "1", "-e", "15"}, "8 ranks has 16"},
      {{"run", "-n", "2"}, "command"},
      {{"run", "-n", "0", "--", "true"}, "0"},
      {{"run", "-n", "2", "--", log.path + "x"}, "cannot run"}};
  for (const auto& [arguments, phrase] : calls) {
    const Outcome outcome = run_warpwire(arguments);
    EXPECT_EQ(outcome.status, 2) << phrase;
    EXPECT_EQ(outcome.out, "");
    expect_mentions(outcome.err, {phrase});
  }
}

TEST(CommandLine, AFailedRunEndsWithOne) {
  const Outcome outcome =
      run_warpwire({"bench", "moe", "--backend=cpu", "--ranks=2", "--tokens=1000000", "--hidden=1000000"});
  EXPECT_EQ(outcome.status, 1);
  expect_mentions(outcome.err, {"bytes are needed"});
}

TEST(Run, GivesEachRankItsPlaceAndItsArgumentsUntouched) {
  const Outcome outcome = run_warpwire({"run", "-n", "2", "--nodes", "2", "--", "sh", "-c",
                                        R"(echo "$WARPWIRE_RANK/$WARPWIRE_SIZE $WARPWIRE_NODE <$1><$2><$3>")", "sh",
                                        "[a,b]", "", "--nodes; $x"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  expect_mentions(outcome.out, {"0/2 node0 <[a,b]><><--nodes; $x>", "1/2 node1 <[a,b]><><--nodes; $x>"});
}

bool is_running(int process) { return std::filesystem::exists("/proc/" + std::to_string(process)); }

TEST(Run, EndsAllRanksAndTheirChildrenWhenOneFails) {
  // Rank 0 ignores SIGTERM, and has a child of its own.
  const char* script =
      R"(if [ "$WARPWIRE_RANK" = 1 ]; then sleep 0.3; exit 7; fi; trap '' TERM; sleep 60 & echo $$ $!; wait)";
  Outcome outcome;
  EXPECT_LT(seconds_taken([&] { outcome = run_warpwire({"run", "-n", "2", "--", "sh", "-c", script}); }), 20);
  EXPECT_EQ(outcome.status, 1);
  expect_mentions(outcome.err, {"rank 1 exited with status 7"});
  int rank = 0;
  int child = 0;
  ASSERT_TRUE(std::istringstream(outcome.out) >> rank >> child);
  EXPECT_FALSE(is_running(rank));
  EXPECT_FALSE(is_running(child));
}

TEST(Run, EndsItsRanksWhenItIsAskedToStop) {
  const TemporaryFile ids("");
  Process launcher({WW_PROGRAM_PATH, "run", "-n", "1", "--", "sh", "-c", R"(echo $$ > "$0"; exec sleep 60)", ids.path});
  int rank = 0;
  for (int tries = 0; tries < 1000 && !(std::ifstream(ids.path) >> rank); ++tries) sleep_seconds(0.01);
  ASSERT_TRUE(is_running(rank));
  kill(launcher.id(), SIGTERM);
  EXPECT_EQ(launcher.wait().status, 1);
  EXPECT_FALSE(is_running(rank));
}

}  // namespace
}  // namespace warpwire::test
