// Runs one collective on random data, and compares every byte with a plain reference.
#pragma once

#include "support/device.hpp"

namespace warpwire::test {

enum class Op { all_reduce, reduce_scatter, all_gather, all_to_all };
inline constexpr std::array kOps{Op::all_reduce, Op::reduce_scatter, Op::all_gather, Op::all_to_all};

struct CollectiveCase {
  Op op;
  std::size_t count;          ///< As the call takes it.
  Dtype dtype = Dtype::bf16;  ///< Of the sums.
  Path path = Path::automatic;
  bool in_window = false;
  bool in_place = false;
  std::size_t shift = 0;  ///< Of both arrays from an aligned address, in elements.

  bool sums() const { return op == Op::all_reduce || op == Op::reduce_scatter; }
  std::size_t element_bytes() const { return sums() ? dtype_bits(dtype) / 8 : 1; }
  std::size_t part_bytes() const { return count * element_bytes(); }
};

class CollectiveRig {
 public:
  /// Collective. No array has more than `most_bytes`.
  CollectiveRig(Communicator& comm, std::size_t most_bytes);

  /// Writes the input for a seed, and poisons the output and the bytes round it.
  void prepare(const CollectiveCase& test, std::uint64_t seed);
  void call(const CollectiveCase& test);
  void expect_result(const CollectiveCase& test, std::uint64_t seed);
  /// All three, with a new seed. The input is overwritten as soon as the call has run.
  void round(const CollectiveCase& test);

  Kernels kernels;

 private:
  struct Arrays {
    std::byte* x;
    std::byte* out;
    std::size_t x_bytes;
    std::size_t out_bytes;
  };
  Arrays arrays_of(const CollectiveCase& test) const;
  Bytes input(const CollectiveCase& test, int rank, std::uint64_t seed) const;
  Bytes expected(const CollectiveCase& test, std::uint64_t seed) const;

  Communicator& comm_;
  Window window_;
  View plain_;
  View out_;
  std::uint64_t rounds_ = 0;
};

/// Collective. On both paths: the host's all-gather, and one that a kernel makes with channels.
void expect_all_gathers_to_work(Communicator& comm);

}  // namespace warpwire::test
