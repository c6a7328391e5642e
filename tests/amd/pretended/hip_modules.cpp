// Loads real code objects, and runs the fiber target's kernels in place of theirs.
#include <cstring>

#include "amd/pretended/code_object.hpp"
#include "amd/pretended/engines.hpp"
#include "amd/pretended/hip_streams.hpp"
#include "amd/pretended/machine.hpp"

namespace warpwire::pretended {
namespace {

struct LoadedKernel {
  int gpu;
  KernelFacts facts;
  detail::KernelEntry stand_in;
};

using Functions = Handles<hipFunction_t, LoadedKernel>;
using Modules = Handles<hipModule_t, std::map<std::string, hipFunction_t>>;

detail::KernelEntry stand_in_for(const std::string& name) {
  for (const detail::KernelTable table : machine().kernels) {
    for (const detail::NamedKernel& kernel : table) {
      if (kernel.name == name) return kernel.entry;
    }
  }
  return {};
}

/// A launch's arguments, of which a kernel gets as many bytes as its code object asks for.
class ArgumentCopies {
 public:
  ArgumentCopies(const std::vector<std::size_t>& sizes, void* const* values) {
    for (const std::size_t bytes : sizes) {
      auto& copy = copies_.emplace_back(bytes / sizeof(Line) + 1);
      pointers_.push_back(std::memcpy(copy.data(), *values++, bytes));
    }
  }

  void* const* pointers() const { return pointers_.data(); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  std::vector<std::vector<Line>> copies_;
  std::vector<void*> pointers_;
};

}  // namespace
}  // namespace warpwire::pretended

using namespace warpwire::pretended;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return hip_call(__func__, [&] {
    if (capture_forbids_waiting()) return hipErrorStreamCaptureUnsupported;
    const CodeObject object = CodeObject::read(image);
    if (object.arch != machine().arch) return hipErrorNoBinaryForGpu;
    auto functions = std::make_shared<std::map<std::string, hipFunction_t>>();
    for (const auto& [name, facts] : object.kernels) {
      require(std::cmp_equal(facts.wave_size, machine().wave_size()), "{} has waves of {}", name, facts.wave_size);
      const LoadedKernel kernel{current_gpu(), facts, stand_in_for(name)};
      functions->emplace(name, Functions::add(std::make_shared<LoadedKernel>(kernel)));
    }
    *module = Modules::add(std::move(functions));
    return hipSuccess;
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return hip_call(__func__, [&] {
    const auto functions = Modules::get(module);
    const auto found = functions->find(name);
    if (found == functions->end()) return hipErrorNotFound;
    *function = found->second;
    return hipSuccess;
  });
}

// Only a program that a HIP compiler built has such symbols.
hipError_t hipGetFuncBySymbol(hipFunction_t* /*function*/, const void* /*symbol*/) {
  return hip_call(__func__, [] { return hipErrorInvalidDeviceFunction; });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                                 hipStream_t stream, void** arguments, void** extra) {
  return hip_call(__func__, [&] {
    const auto kernel = Functions::get(function);
    const KernelFacts& facts = kernel->facts;
    require(kernel->gpu == current_gpu(), "the module is of GPU {}, but GPU {} is current", kernel->gpu, current_gpu());
    require(kernel->stand_in.function != nullptr, "the fiber target has no such kernel");
    require(blocks_y * blocks_z * threads_y * threads_z == 1 && threads % facts.wave_size == 0 && extra == nullptr,
            "the double knows only launches of whole waves in one dimension, with kernelParams");
    const auto waves = static_cast<int>(threads / facts.wave_size);
    if (blocks == 0 || waves == 0 || waves > kWavesInBlock || threads > facts.most_threads ||
        facts.static_shared_bytes + shared_bytes > machine().shared_bytes()) {
      return hipErrorInvalidValue;
    }
    const auto copies = std::make_shared<ArgumentCopies>(facts.parameter_bytes, arguments);
    enqueue(stream, [entry = kernel->stand_in, copies, count = static_cast<int>(blocks), waves](auto& pool) {
      const RunningKernel running;
      pool.run(count, [&](int block) { entry.run_block(entry.function, copies->pointers(), {block, count, waves}); });
    });
    return hipSuccess;
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
