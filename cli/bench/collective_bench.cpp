#include "bench/collective_bench.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "bench/patterns.hpp"
#include "bench/stopwatch.hpp"

namespace warpwire::bench {
namespace {

using detail::collectives::Kind;

constexpr int kReplays = 11;
constexpr std::size_t kElementBytes = 2;

int parts_of(Kind kind, int ranks) { return kind == Kind::all_reduce ? 1 : ranks; }

class CollectiveRig {
 public:
  CollectiveRig(Communicator& comm, const CollectiveRequest& request)
      : comm_(comm),
        request_(request),
        parts_(parts_of(request.kind, comm.size())),
        most_bytes_(request.sizes(comm.size()).back()),
        patterns_(comm, Patterns::keys_for(most_bytes_) * comm.size()),
        stopwatch_(comm),
        window_(comm.allocate(most_bytes_)),
        plain_(comm.allocate_local(most_bytes_)),
        out_(comm.allocate_local(most_bytes_)) {}

  CollectiveResult measure(std::size_t bytes) {
    const std::size_t part = bytes / parts_;
    const std::array inputs{plain_.data(), window_.view().data()};
    const std::uint64_t wrong_before = patterns_.wrong_elements();
    const std::size_t bytes_in_replay = comm_.backend() == "cpu" ? 16 << 20 : 256 << 20;
    const int passes = request_.sweep.iterations.value_or(std::clamp<std::size_t>(bytes_in_replay / bytes, 4, 100));
    std::vector<double> times;
    for (std::byte* x : inputs) {
      for (int pass = 0; pass < request_.sweep.warm_up; ++pass) call(x, part);
      prepare(x, part);
      times.push_back(stopwatch_.measure({{[&](int) { call(x, part); }}}, passes, kReplays)[0]);
      check(part);
    }
    return {bytes, times[0], times[1], on_all_ranks(comm_, patterns_.wrong_elements() == wrong_before)};
  }

 private:
  int parts_of_input() const { return request_.kind == Kind::all_gather ? 1 : parts_; }
  std::uint32_t key_of(int rank, int part) const { return scramble((checks_ << 20) + (rank << 10) + part); }

  void call(const std::byte* x, std::size_t part) {
    const CollectiveOptions options{.path = request_.path};
    const std::size_t count = part / kElementBytes;
    switch (request_.kind) {
      case Kind::all_reduce:
        return comm_.all_reduce(x, out_.data(), count, Dtype::bf16, options);
      case Kind::reduce_scatter:
        return comm_.reduce_scatter(x, out_.data(), count, Dtype::bf16, options);
      case Kind::all_gather:
        return comm_.all_gather(x, out_.data(), part, options);
      case Kind::all_to_all:
        return comm_.all_to_all(x, out_.data(), part, options);
    }
  }

  void prepare(std::byte* x, std::size_t part) {
    ++checks_;
    for (int i = 0; i < parts_of_input(); ++i)
      patterns_.fill_span(x + i * part, part, Pattern::bf16, key_of(comm_.rank(), i));
    patterns_.fill_span(out_.data(), part * parts_, Pattern::poison, 0);
  }

  void check(std::size_t part) {
    const auto key_from = [&](int rank) { return key_of(rank, parts_of_input() == 1 ? 0 : comm_.rank()); };
    if (!sums(request_.kind)) {
      for (int rank = 0; rank < comm_.size(); ++rank)
        patterns_.check_span(out_.data() + rank * part, part, Pattern::bf16, {key_from(rank)});
      return;
    }
    std::vector<std::uint32_t> keys;
    std::vector<std::size_t> node_starts;
    for (const std::vector<int>& node : comm_.nodes()) {
      if (!keys.empty()) node_starts.push_back(keys.size());
      std::ranges::transform(node, std::back_inserter(keys), key_from);
    }
    patterns_.check_span(out_.data(), part, Pattern::bf16, keys, node_starts);
  }

  Communicator& comm_;
  const CollectiveRequest& request_;
  int parts_;
  std::size_t most_bytes_;
  Patterns patterns_;
  Stopwatch stopwatch_;
  Window window_;
  View plain_;
  View out_;
  std::uint32_t checks_ = 0;
};

double gigabytes_per_second(std::size_t bytes, double us) { return static_cast<double>(bytes) / us / 1e3; }

}  // namespace

std::vector<std::size_t> CollectiveRequest::sizes(int ranks) const {
  const std::size_t unit = kElementBytes * parts_of(kind, ranks);
  if (sweep.max_bytes < unit) {
    throw InvalidArgument(fmt::format("--max-bytes is {}, but the smallest {} of {} ranks has {}.", sweep.max_bytes,
                                      name_of(kind), ranks, unit));
  }
  std::vector<std::size_t> all = sweep.sizes();
  for (std::size_t& bytes : all) bytes = std::max(bytes / unit * unit, unit);
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

bool CollectiveReport::verified() const { return std::ranges::all_of(results, &CollectiveResult::verified); }

CollectiveReport run_collective_benchmark(Communicator& comm, const CollectiveRequest& request) {
  CollectiveReport report{request, Setting::of(comm), {}};
  if (request.path == Path::automatic) report.request.path = comm.nodes().size() > 1 ? Path::network : Path::direct;
  CollectiveRig rig(comm, report.request);
  for (const std::size_t bytes : request.sizes(comm.size())) report.results.push_back(rig.measure(bytes));
  return report;
}

std::string as_table(const CollectiveReport& report) {
  const Setting& setting = report.setting;
  std::string text = fmt::format("{} of bf16 by {} ranks on {} ({}), path {}\n", name_of(report.request.kind),
                                 setting.ranks, setting.device, setting.backend, name_of(report.request.path));
  text += "  bytes  of a rank's larger array; GB/s is these over the latency\n\n";
  text += fmt::format("{:>11} {:>23} {:>23}\n", "", "plain input", "input in a window");
  text += fmt::format("{0:>11} {1:>12} {2:>10} {1:>12} {2:>10}  check\n", "bytes", "latency us", "GB/s");
  for (const CollectiveResult& result : report.results) {
    text +=
        fmt::format("{:>11} {:>12.2f} {:>10.3f} {:>12.2f} {:>10.3f}  {}\n", result.bytes, result.latency_us,
                    gigabytes_per_second(result.bytes, result.latency_us), result.window_latency_us,
                    gigabytes_per_second(result.bytes, result.window_latency_us), result.verified ? "exact" : "WRONG");
  }
  return text + setting.caveat();
}

std::string as_json(const CollectiveReport& report) {
  nlohmann::ordered_json object{{"backend", report.setting.backend},
                                {"device", report.setting.device},
                                {"ranks", report.setting.ranks},
                                {"path", name_of(report.request.path)}};
  for (const auto& [bytes, us, window_us, verified] : report.results) {
    object["results"].push_back({{"bytes", bytes},
                                 {"latency_us", rounded(us)},
                                 {"gigabytes_per_second", rounded(gigabytes_per_second(bytes, us))},
                                 {"window_latency_us", rounded(window_us)},
                                 {"window_gigabytes_per_second", rounded(gigabytes_per_second(bytes, window_us))},
                                 {"verified", verified}});
  }
  return object.dump(2) + "\n";
}

}  // namespace warpwire::bench
