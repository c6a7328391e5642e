// The `warpwire` program's command line.
#include <CLI/CLI.hpp>

#include "commands.hpp"
#include "moe/layout.hpp"
#include "warpwire/detail/handles.hpp"

namespace warpwire::cli {
namespace {

using detail::collectives::Kind;

template <class T>
CLI::Option* add_optional(CLI::App& app, const std::string& name, std::optional<T>& value, const std::string& help) {
  return app.add_option_function<T>(name, [&value](const T& given) { value = given; }, help);
}

/// An option whose words stand for values.
template <class T>
void add_choice(CLI::App& app, const std::string& name, T& value, const std::map<std::string, T>& words,
                const std::string& help) {
  app.add_option(name, help)->check(CLI::IsMember(words))->each([&value, words](const std::string& word) {
    value = words.at(word);
  });
}

void describe(CLI::App& app, BenchFlags& flags) {
  app.add_option("--backend", flags.backend, "By default a GPU, if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda", "hip"}));
  add_optional(app, "--ranks", flags.ranks, "How many to start; by default the launcher's, or 8, or 2 for put and get");
  app.add_option("--nodes", flags.nodes, "Pretended nodes to deal the ranks into");
  app.add_flag("--threads", flags.threads, "Ranks are threads, not processes");
  app.add_flag("--json", flags.json, "Prints one JSON object");
}

void describe_repeats(CLI::App& app, bench::Sweep& sweep, int most) {
  add_optional(app, "-n,--iterations", sweep.iterations, "Calls in a timing")->check(CLI::Range(1, most));
  app.add_option("-w,--warm-up", sweep.warm_up, "Calls before it")->check(CLI::Range(0, most))->capture_default_str();
}

void describe_sizes(CLI::App& app, bench::Sweep& sweep) {
  const auto add_size = [&](const std::string& name, std::size_t& bytes, const std::string& help) {
    app.add_option(name, bytes, help)
        ->transform(CLI::AsSizeValue(false))
        ->check(CLI::Range(std::size_t{1}, bench::Sweep::kMostBytes))
        ->capture_default_str();
  };
  add_size("-b,--min-bytes", sweep.min_bytes, "The first size, such as 8, 64K or 8M");
  add_size("-e,--max-bytes", sweep.max_bytes, "No size is larger");
  app.add_option("-f,--factor", sweep.factor, "From one size to the next")
      ->check(CLI::Range(2, 1 << 30))
      ->capture_default_str();
}

void describe(CLI::App& app, Path& path) {
  add_choice(app, "-t,--path", path,
             {{"direct", Path::direct},
              {"lsa", Path::direct},
              {"copy_engine", Path::copy_engine},
              {"sdma", Path::copy_engine},
              {"network", Path::network},
              {"ibgda", Path::network}},
             "By default direct, or between nodes the network");
}

void describe(CLI::App& app, BenchCollectiveCommand& command, Kind kind) {
  app.preparse_callback([&command, kind](std::size_t) { command.request.kind = kind; });
  describe(app, command.flags);
  describe(app, command.request.path);
  // They are all in one graph.
  describe_repeats(app, command.request.sweep, 10'000);
  describe_sizes(app, command.request.sweep);
}

void describe(CLI::App& app, BenchChannelCommand& command, bench::Primitive primitive) {
  using bench::Callers;
  bench::ChannelRequest& request = command.request;
  bench::Manner& manner = request.manner;
  app.preparse_callback([&manner, primitive](std::size_t) { manner.primitive = primitive; });
  describe(app, command.flags);
  add_choice(app, "-s,--scope", manner.callers,
             {{"thread", Callers::thread}, {"warp", Callers::warp}, {"block", Callers::block}},
             "Who makes each call; by default a block");
  describe_repeats(app, request.sweep, 1'000'000);
  if (primitive == bench::Primitive::barrier) return;

  describe(app, manner.path);
  describe_sizes(app, request.sweep);
  add_choice(app, "-C,--completion", manner.by_signal, {{"quiet", false}, {"signal", true}},
             "By a flush, which is the default, or by a signal");
  app.add_flag("-a,--one-commit", manner.one_commit, "Defers the posts of a batch, and commits once");
  app.add_option("-A,--operations", manner.parts, "Operations in a transfer")
      ->check(CLI::Range(1, 1 << 16))
      ->capture_default_str();
  add_optional(app, "--blocks", request.blocks,
               "For bandwidth, at most so many; by default the rank's share, or 1 through the proxy")
      ->check(CLI::Range(1, bench::kMostTransferBlocks));
}

void describe(CLI::App& app, BenchMoeCommand& command) {
  bench::Request& request = command.request;
  describe(app, command.flags);
  app.add_option("--model", request.model, "Sets the experts, top-k and hidden size")
      ->check(CLI::IsMember(bench::model_names()))
      ->capture_default_str();
  add_optional(app, "--experts", request.experts, "Overrides the model's");
  add_optional(app, "--top-k", request.top_k, "Overrides the model's");
  add_optional(app, "--hidden", request.hidden, "Overrides the model's");
  app.add_option("--tokens", request.tokens, "Tokens for each rank, such as 1,128,4096")
      ->delimiter(',')
      ->check(CLI::Range(1, detail::moe::kMaxTokens));
  app.add_option("--dtype", request.dtype, "Of dispatch; fp8 and fp4 carry scales. Combine is bf16")
      ->check(CLI::IsMember(bench::dtype_names()))
      ->capture_default_str();
  app.add_option("--layout", request.layout, "Of the received rows")
      ->check(CLI::IsMember(bench::layout_names()))
      ->capture_default_str();
  add_optional(app, "--capacity", request.capacity, "Rows of room, in place of the worst case");
  app.add_flag("--quantize", request.quantize,
               "Dispatch makes the fp8 from bf16; also times a separate kernel for that");
  app.add_flag("--halves", request.halves, "Also times the round trip in send and receive halves");
  app.add_flag("--copy-in", request.copy_in, "Also times the round trip with the results in an ordinary array");
  app.add_flag("--tail", request.tail, "Also times 1,000 round trips one by one, for the 99th percentile");
  add_optional(app, "--blocks", request.blocks, "At most this many SMs, or CPU threads, for each rank");
  app.add_option("--routing", request.routing_file, "Replays a router log in JSON Lines, in place of uniform routing")
      ->type_name("FILE")
      ->check([](const std::string& path) { return path.empty() ? "the file's name is empty" : ""; });
}

void describe(CLI::App& app, RunCommand& command) {
  app.add_option("-n,--ranks", command.ranks, "How many ranks to start")->required()->check(CLI::Range(1, kMaxRanks));
  app.add_option("--nodes", command.nodes, "Pretended nodes to deal the ranks into");
  app.add_option("command", command.command, "The program and its arguments, after --")->required()->expected(1);
}

void describe(CLI::App& app, DoctorCommand& command) {
  app.add_flag("--json", command.json, "Prints one JSON object");
  add_optional(app, "--sysfs-root", command.sysfs_root, "Stands for /sys. No transfer is tried")
      ->type_name("DIR")
      ->check(CLI::ExistingDirectory.description(""));
}

int run_program(std::vector<std::string> arguments) {
  CLI::App app("Lets GPU kernels talk to each other.", "warpwire");
  app.set_version_flag("--version", "warpwire " WW_VERSION);
  app.require_subcommand(1);
  BenchMoeCommand bench_moe;
  BenchChannelCommand bench_channel;
  BenchCollectiveCommand bench_collective;
  RunCommand run;
  DoctorCommand doctor;
  CLI::App* bench_app =
      app.add_subcommand("bench", "Measures an operation, and checks its results")->require_subcommand(1);
  describe(*bench_app->add_subcommand("moe", "Dispatch and combine, beside the floor for the same bytes"), bench_moe);
  describe(*bench_app->add_subcommand("put", "A channel's put: latency and bandwidth by size"), bench_channel,
           bench::Primitive::put);
  describe(*bench_app->add_subcommand("get", "The same for its get"), bench_channel, bench::Primitive::get);
  describe(*bench_app->add_subcommand("barrier", "A barrier inside a kernel"), bench_channel,
           bench::Primitive::barrier);
  for (const Kind kind : {Kind::all_reduce, Kind::reduce_scatter, Kind::all_gather, Kind::all_to_all}) {
    std::string name = name_of(kind);
    std::ranges::replace(name, '_', '-');
    describe(*bench_app->add_subcommand(name, "The collective: latency and bandwidth by size"), bench_collective, kind);
  }
  CLI::App* run_app = app.add_subcommand("run", "Starts ranks on this machine, and ends them all when one fails");
  describe(*run_app, run);
  describe(*app.add_subcommand("doctor", "Devices, links, runtimes and the network, and what is wrong with them"),
           doctor);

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
  if (run_app->parsed()) return run.execute();
  if (app.got_subcommand("doctor")) return doctor.execute();
  if (bench_app->got_subcommand("moe")) return bench_moe.execute(std::move(arguments));
  for (const char* primitive : {"put", "get", "barrier"}) {
    if (bench_app->got_subcommand(primitive)) return bench_channel.execute(std::move(arguments));
  }
  return bench_collective.execute(std::move(arguments));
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
