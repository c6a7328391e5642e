#include "bench/stopwatch.hpp"

#include <algorithm>

#include "bench_program.hpp"

namespace warpwire::bench {
namespace {

struct Interval {
  std::uint64_t start_ns;
  std::uint64_t end_ns;
};

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

Stopwatch::Stopwatch(Communicator& comm)
    : comm_(comm),
      gate_(load_required(backend_of(comm), detail::bench_program(), "gate")),
      stamp_(load_required(backend_of(comm), detail::bench_program(), "stamp")),
      stamps_(comm.allocate_local(sizeof(Interval))) {}

std::vector<double> Stopwatch::measure(const std::vector<Trial>& trials, int passes, int replays) {
  detail::Backend& backend = backend_of(comm_);
  const Stream stream = comm_.stream();
  std::vector<detail::Graph> graphs;
  graphs.reserve(trials.size());
  for (const Trial& trial : trials) {
    const auto queue_all = [&] {
      if (trial.gated) backend.launch_with(gate_, {1, 1}, comm_.handle(), stream);
      backend.launch_with(stamp_, {1, 1}, stamps_.data<std::uint64_t>(), stream);
      for (int pass = 0; pass < passes; ++pass) trial.queue(pass);
      backend.launch_with(stamp_, {1, 1}, stamps_.data<std::uint64_t>() + 1, stream);
    };
    graphs.push_back(trial.takes_part ? backend.capture(stream, queue_all) : [](Stream) {});
  }

  std::vector<std::vector<double>> samples(trials.size());
  for (int replay = -1; replay < replays; ++replay) {
    for (std::size_t i = 0; i < trials.size(); ++i) {
      const double us = replay_us(graphs[i], trials[i].takes_part, runs_for(passes));
      if (replay >= 0) samples[i].push_back(us / passes);
    }
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

std::vector<double> Stopwatch::time_each(const Trial& trial, int passes, int samples) {
  detail::Backend& backend = backend_of(comm_);
  const Stream stream = comm_.stream();
  const View stamps = comm_.allocate_local((passes + 1) * sizeof(std::uint64_t));
  const detail::Graph graph = backend.capture(stream, [&] {
    backend.launch_with(gate_, {1, 1}, comm_.handle(), stream);
    for (int pass = 0; pass <= passes; ++pass) {
      backend.launch_with(stamp_, {1, 1}, stamps.data<std::uint64_t>() + pass, stream);
      if (pass < passes) trial.queue(pass);
    }
  });
  std::vector<double> times;
  while (std::ssize(times) < samples) {
    comm_.barrier();
    for (int run = 0; run < runs_for(passes); ++run) graph(stream);
    comm_.barrier();
    const auto ns = download<std::uint64_t>(comm_, stamps.data(), passes + 1);
    for (int pass = 0; pass < passes; ++pass)
      times.push_back(static_cast<double>(std::ranges::max(all_gather(comm_, ns[pass + 1] - ns[pass]))) / 1e3);
  }
  return times;
}

// A GPU starts on a long graph of short kernels before all of it has been handed over, and then has to wait.
int Stopwatch::runs_for(int passes) const { return comm_.backend() != "cpu" && passes >= 50 ? 2 : 1; }

double Stopwatch::replay_us(const detail::Graph& graph, bool takes_part, int runs) {
  comm_.barrier();
  for (int run = 0; run < runs; ++run) graph(comm_.stream());
  comm_.barrier();
  const auto intervals =
      all_gather(comm_, takes_part ? download<Interval>(comm_, stamps_.data(), 1)[0] : Interval{UINT64_MAX, 0});
  // Only ranks on one device have the same clock.
  std::uint64_t longest_ns = 0;
  for (int first = 0; first < comm_.size(); ++first) {
    for (int last = 0; last < comm_.size(); ++last) {
      if (intervals[last].end_ns < intervals[first].start_ns || !share_device(comm_, first, last)) continue;
      longest_ns = std::max(longest_ns, intervals[last].end_ns - intervals[first].start_ns);
    }
  }
  return static_cast<double>(longest_ns) / 1e3;
}

}  // namespace warpwire::bench
