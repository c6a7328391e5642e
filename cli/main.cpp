// The `warpwire` program's command line.
#include <CLI/CLI.hpp>

#include "commands.hpp"
#include "warpwire/detail/handles.hpp"

namespace warpwire::cli {
namespace {

template <class T>
CLI::Option* add_optional(CLI::App& app, const std::string& name, std::optional<T>& value, const std::string& help) {
  return app.add_option_function<T>(name, [&value](const T& given) { value = given; }, help);
}

void describe(CLI::App& app, BenchMoeCommand& command) {
  bench::Request& request = command.request;
  app.add_option("--backend", command.backend, "By default a GPU, if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda", "hip"}));
  add_optional(app, "--ranks", command.ranks, "How many ranks to start; by default 8, or those of the launcher");
  app.add_option("--nodes", command.nodes, "Pretended nodes to deal the ranks into");
  app.add_flag("--threads", command.threads, "Ranks are threads, not processes");
  app.add_option("--model", request.model, "Sets the experts, top-k and hidden size")
      ->check(CLI::IsMember(bench::model_names()))
      ->capture_default_str();
  add_optional(app, "--experts", request.experts, "Overrides the model's");
  add_optional(app, "--top-k", request.top_k, "Overrides the model's");
  add_optional(app, "--hidden", request.hidden, "Overrides the model's");
  app.add_option("--tokens", request.tokens, "Tokens for each rank, such as 1,128,4096")->delimiter(',');
  app.add_option("--dtype", request.dtype, "Of dispatch; fp8 and fp4 carry scales. Combine is bf16")
      ->check(CLI::IsMember(bench::dtype_names()))
      ->capture_default_str();
  app.add_option("--layout", "Of the received rows")->check(CLI::IsMember({"tokens"}));
  add_optional(app, "--blocks", request.blocks, "At most this many SMs, or CPU threads, for each rank");
  app.add_option("--routing", request.routing_file, "Replays a router log in JSON Lines, in place of uniform routing")
      ->type_name("FILE")
      ->check([](const std::string& path) { return path.empty() ? "the file's name is empty" : ""; });
  app.add_flag("--json", command.json, "Prints one JSON object");
}

void describe(CLI::App& app, RunCommand& command) {
  app.add_option("-n,--ranks", command.ranks, "How many ranks to start")->required()->check(CLI::Range(1, kMaxRanks));
  app.add_option("--nodes", command.nodes, "Pretended nodes to deal the ranks into");
  app.add_option("command", command.command, "The program and its arguments, after --")->required()->expected(1);
}

int run_program(std::vector<std::string> arguments) {
  CLI::App app("Lets GPU kernels talk to each other.", "warpwire");
  app.set_version_flag("--version", "warpwire " WW_VERSION);
  app.require_subcommand(1);
  BenchMoeCommand bench_moe;
  RunCommand run;
  CLI::App* bench_app =
      app.add_subcommand("bench", "Measures an operation, and checks its results")->require_subcommand(1);
  describe(*bench_app->add_subcommand("moe", "Dispatch and combine, beside the floor for the same bytes"), bench_moe);
  CLI::App* run_app = app.add_subcommand("run", "Starts ranks on this machine, and ends them all when one fails");
  describe(*run_app, run);

  // The arguments of a command to run go to it untouched: the parser would split "[a,b]" and drop "".
  const auto dashes = std::find(arguments.begin(), arguments.end(), "--");
  const bool has_command = arguments.size() > 1 && arguments[1] == "run" && arguments.end() - dashes > 1;
  std::vector<std::string> parsed(arguments.begin() + 1, has_command ? dashes : arguments.end());
  if (has_command) parsed.emplace_back("COMMAND");
  try {
    std::reverse(parsed.begin(), parsed.end());
    app.parse(parsed);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kWrongCall;
  }
  if (has_command) run.command.assign(dashes + 1, arguments.end());
  return run_app->parsed() ? run.execute() : bench_moe.execute(std::move(arguments));
}

}  // namespace
}  // namespace warpwire::cli

int main(int argc, char** argv) {
  using namespace warpwire::cli;
  try {
    return run_program({argv, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "warpwire: %s\n", error.what());
    return dynamic_cast<const WrongCall*>(&error) != nullptr ? kWrongCall : kFailedRun;
  }
}
