#include "bench/patterns.hpp"

#include "bench_program.hpp"

namespace warpwire::bench {

Patterns::Patterns(Communicator& comm, std::size_t max_keys)
    : comm_(comm),
      fill_(load_required(backend_of(comm), detail::bench_program(), "fill_rows")),
      check_(load_required(backend_of(comm), detail::bench_program(), "check_rows")),
      keys_(comm.allocate_local(max_keys * sizeof(std::uint32_t))),
      wrong_(comm.allocate_local(sizeof(std::uint64_t))) {}

void Patterns::fill(RowArray rows, Pattern pattern, const std::vector<std::uint32_t>& keys) {
  comm_.copy(keys_.data(), keys.data(), keys.size() * sizeof keys[0]);
  run(fill_, rows, pattern, keys.size(), 1);
}

void Patterns::poison(RowArray rows, std::size_t count) { run(fill_, rows, Pattern::poison, count, 0); }

void Patterns::check(RowArray rows, Pattern pattern, const std::vector<std::uint32_t>& keys, int keys_per_row) {
  comm_.copy(keys_.data(), keys.data(), keys.size() * sizeof keys[0]);
  run(check_, rows, pattern, keys.size() / keys_per_row, keys_per_row);
}

void Patterns::fill_span(std::byte* data, std::size_t bytes, Pattern pattern, std::uint32_t key) {
  run_on_span(fill_, data, bytes, pattern, {key}, {});
}

void Patterns::check_span(std::byte* data, std::size_t bytes, Pattern pattern, const std::vector<std::uint32_t>& keys,
                          const std::vector<std::size_t>& node_starts) {
  run_on_span(check_, data, bytes, pattern, keys, node_starts);
}

void Patterns::run_on_span(detail::KernelEntry kernel, std::byte* data, std::size_t bytes, Pattern pattern,
                           const std::vector<std::uint32_t>& keys, const std::vector<std::size_t>& node_starts) {
  const auto run_rows = [&](std::size_t first, std::size_t count, std::size_t row_bytes) {
    std::vector<std::uint32_t> of_rows;
    for (std::size_t row = first; row < first + count; ++row) {
      for (const std::uint32_t key : keys) of_rows.push_back(scramble(key + row) | 1);
      for (const std::size_t start : node_starts)
        of_rows[of_rows.size() - keys.size() + start] = starting_node(of_rows[of_rows.size() - keys.size() + start]);
    }
    comm_.copy(keys_.data(), of_rows.data(), of_rows.size() * sizeof of_rows[0]);
    run(kernel, {data + first * kSpanRowBytes, row_bytes}, pattern, count, static_cast<int>(keys.size()));
  };
  run_rows(0, bytes / kSpanRowBytes, kSpanRowBytes);
  run_rows(bytes / kSpanRowBytes, 1, bytes % kSpanRowBytes);
}

std::uint64_t Patterns::wrong_elements() { return download<std::uint64_t>(comm_, wrong_.data(), 1)[0]; }

void Patterns::run(detail::KernelEntry kernel, RowArray rows, Pattern pattern, std::size_t count, int keys_per_row) {
  if (count == 0 || rows.row_bytes == 0) return;
  detail::Backend& backend = backend_of(comm_);
  backend.launch_with(kernel, {detail::state_of(comm_)->block_share(), backend.device().max_warps},
                      PatternArguments{.pattern = pattern,
                                       .rows = static_cast<std::byte*>(rows.data),
                                       .stride = rows.stride,
                                       .row_bytes = static_cast<std::uint32_t>(rows.row_bytes),
                                       .count = static_cast<int>(count),
                                       .keys = keys_.data<std::uint32_t>(),
                                       .keys_per_row = keys_per_row,
                                       .wrong = wrong_.data<std::uint64_t>()},
                      comm_.stream());
}

}  // namespace warpwire::bench
