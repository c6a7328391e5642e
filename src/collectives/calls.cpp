// The communicator's collective calls.
#include "collectives/collectives.hpp"

namespace warpwire {

using detail::state_of;
using detail::collectives::Kind;

void Communicator::all_reduce(const void* x, void* out, std::size_t count, Dtype dtype,
                              const CollectiveOptions& options) {
  state_of(*this)->collectives().run({Kind::all_reduce, x, out, count, dtype, options});
}

void Communicator::reduce_scatter(const void* x, void* out, std::size_t count, Dtype dtype,
                                  const CollectiveOptions& options) {
  state_of(*this)->collectives().run({Kind::reduce_scatter, x, out, count, dtype, options});
}

void Communicator::all_gather(const void* x, void* out, std::size_t nbytes, const CollectiveOptions& options) {
  state_of(*this)->collectives().run({Kind::all_gather, x, out, nbytes, Dtype::u8, options});
}

void Communicator::all_to_all(const void* x, void* out, std::size_t nbytes, const CollectiveOptions& options) {
  state_of(*this)->collectives().run({Kind::all_to_all, x, out, nbytes, Dtype::u8, options});
}

}  // namespace warpwire
