#include "support/collective_rig.hpp"

#include <fmt/format.h>

#include "support/reference.hpp"

namespace warpwire::test {
namespace {

constexpr std::size_t kMargin = 256;
constexpr std::size_t kArrayGuardBytes = 32;
constexpr std::uint8_t kArrayPoison = 0xa5;

Bytes sum_integers(const std::vector<Bytes>& rows, std::size_t width) {
  Bytes sums(rows[0].size());
  for (std::size_t at = 0; at < sums.size(); at += width) {
    std::uint64_t sum = 0;
    for (const Bytes& row : rows) {
      std::uint64_t value = 0;
      std::memcpy(&value, &row[at], width);
      sum += value;
    }
    std::memcpy(&sums[at], &sum, width);
  }
  return sums;
}

bool is_integer(Dtype dtype) { return dtype == Dtype::i32 || dtype == Dtype::i64; }

}  // namespace

CollectiveRig::CollectiveRig(Communicator& comm, std::size_t most_bytes)
    : kernels(comm),
      comm_(comm),
      window_(comm.allocate(most_bytes + 3 * kMargin)),
      plain_(comm.allocate_local(most_bytes + 3 * kMargin)),
      out_(comm.allocate_local(most_bytes + 3 * kMargin)) {
  comm.barrier();
}

CollectiveRig::Arrays CollectiveRig::arrays_of(const CollectiveCase& test) const {
  const std::size_t part = test.part_bytes();
  const std::size_t whole = test.op == Op::all_reduce ? part : part * comm_.size();
  const std::size_t start = kMargin + test.shift * test.element_bytes();
  std::byte* home = (test.in_window ? window_.view() : plain_).data() + start;
  Arrays arrays{home, test.in_place ? home : out_.data() + start, test.op == Op::all_gather ? part : whole,
                test.op == Op::reduce_scatter ? part : whole};
  if (test.in_place && test.op == Op::all_gather) arrays.x += part * comm_.rank();
  if (test.in_place && test.op == Op::reduce_scatter) arrays.out += part * comm_.rank();
  return arrays;
}

Bytes CollectiveRig::input(const CollectiveCase& test, int rank, std::uint64_t seed) const {
  Bytes bytes = random_bytes(arrays_of(test).x_bytes, 1000 * seed + rank);
  if (!test.sums() || is_integer(test.dtype)) return bytes;
  // Finite, of either sign, and of sizes that differ enough for the order of a sum to matter.
  const std::size_t width = test.element_bytes();
  for (std::size_t top = width - 1; top < bytes.size(); top += width) bytes[top] = (bytes[top] & 0x8f) | 0x30;
  return bytes;
}

Bytes CollectiveRig::expected(const CollectiveCase& test, std::uint64_t seed) const {
  const auto part = static_cast<std::ptrdiff_t>(test.part_bytes());
  const std::ptrdiff_t start = test.op == Op::reduce_scatter || test.op == Op::all_to_all ? part * comm_.rank() : 0;
  std::vector<Bytes> parts;
  Bytes joined;
  for (int rank = 0; rank < comm_.size(); ++rank) {
    const Bytes theirs = input(test, rank, seed);
    parts.emplace_back(theirs.begin() + start, theirs.begin() + start + part);
    if (!test.sums()) joined.insert(joined.end(), parts.back().begin(), parts.back().end());
  }
  if (!test.sums()) return joined;
  if (is_integer(test.dtype)) return sum_integers(parts, test.element_bytes());
  std::vector<Bytes> of_nodes;
  for (const std::vector<int>& node : comm_.nodes()) {
    std::vector<Bytes> addends;
    addends.reserve(node.size());
    for (const int rank : node) addends.push_back(parts[rank]);
    of_nodes.push_back(sum_rows(test.dtype, addends, part));
  }
  return of_nodes.size() == 1 ? of_nodes.front() : sum_rows(test.dtype, of_nodes, part);
}

void CollectiveRig::prepare(const CollectiveCase& test, std::uint64_t seed) {
  const Arrays arrays = arrays_of(test);
  upload(comm_, arrays.out - kArrayGuardBytes, Bytes(arrays.out_bytes + 2 * kArrayGuardBytes, kArrayPoison));
  upload(comm_, arrays.x, input(test, comm_.rank(), seed));
}

void CollectiveRig::call(const CollectiveCase& test) {
  const auto [x, out, x_bytes, out_bytes] = arrays_of(test);
  const CollectiveOptions options{.path = test.path};
  if (test.op == Op::all_reduce) comm_.all_reduce(x, out, test.count, test.dtype, options);
  if (test.op == Op::reduce_scatter) comm_.reduce_scatter(x, out, test.count, test.dtype, options);
  if (test.op == Op::all_gather) comm_.all_gather(x, out, test.count, options);
  if (test.op == Op::all_to_all) comm_.all_to_all(x, out, test.count, options);
}

void CollectiveRig::expect_result(const CollectiveCase& test, std::uint64_t seed) {
  const Arrays arrays = arrays_of(test);
  // The rest of `x` lies round the output of a reduce-scatter in place.
  const std::size_t guard = test.in_place && test.op == Op::reduce_scatter ? 0 : kArrayGuardBytes;
  Bytes wanted = expected(test, seed);
  wanted.insert(wanted.begin(), guard, kArrayPoison);
  wanted.insert(wanted.end(), guard, kArrayPoison);
  EXPECT_TRUE(same(download<std::uint8_t>(comm_, arrays.out - guard, wanted.size()), wanted))
      << fmt::format("op {} of {} {} on {} ranks, path {}, in a window {}, in place {}, shift {}",
                     static_cast<int>(test.op), test.count, dtype_name(test.dtype), comm_.size(),
                     static_cast<int>(test.path), test.in_window, test.in_place, test.shift);
}

void CollectiveRig::round(const CollectiveCase& test) {
  prepare(test, ++rounds_);
  call(test);
  if (!test.in_place) kernels.fill(arrays_of(test).x, arrays_of(test).x_bytes, 0);
  expect_result(test, rounds_);
}

void expect_all_gathers_to_work(Communicator& comm) {
  constexpr std::size_t kBytes = 100'001;
  CollectiveRig rig(comm, kBytes * comm.size());
  const Window window = comm.allocate(kBytes * (comm.size() + 1));
  std::vector<Step> puts(comm.size(), {.remote_slot = 9, .to = kBytes * (comm.rank() + 1), .bytes = kBytes});
  for (int peer = 0; peer < comm.size(); ++peer) puts[peer].peer = peer;
  const View steps = on_device(comm, puts);
  std::uint64_t round = 0;
  for (const Path path : {Path::direct, Path::copy_engine}) {
    for (const bool in_window : {false, true})
      rig.round({.op = Op::all_gather, .count = kBytes, .path = path, .in_window = in_window});

    upload(comm, window.view().data(), random_bytes(kBytes, 100 * ++round + comm.rank()));
    comm.barrier();
    rig.kernels.run("channel_steps",
                    {.window = window.handle(), .path = path, .rounds = comm.size(), .from = steps.data()});
    for (int peer = 0; peer < comm.size(); ++peer) {
      comm.wait_signal(peer, 9, round);
      EXPECT_TRUE(same(download<std::uint8_t>(comm, window.view().data() + kBytes * (peer + 1), kBytes),
                       random_bytes(kBytes, 100 * round + peer)));
    }
    comm.barrier();
  }
}

}  // namespace warpwire::test
