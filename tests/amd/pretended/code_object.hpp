// What an AMDGPU code object says of itself, in the MessagePack note of its ELF file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace warpwire::pretended {

struct KernelFacts {
  std::vector<std::size_t> parameter_bytes;
  std::uint64_t wave_size;
  std::uint64_t most_threads;
  std::uint64_t static_shared_bytes;
};

struct CodeObject {
  /// It is a Violation if the image is anything else.
  static CodeObject read(const void* image);

  std::string arch;
  std::map<std::string, KernelFacts> kernels;
};

}  // namespace warpwire::pretended
