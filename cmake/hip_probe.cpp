// Hip.cmake builds only for the architectures for which this compiles.
#include "warpwire/device/target.hpp"

WW_KERNEL void probe(std::uint64_t* word, float value) {
  using namespace warpwire::target;
  if (block_all(now_ns() != 0)) add_release<warpwire::Scope::system>(word, narrow_e4m3_pair(value, value));
}
