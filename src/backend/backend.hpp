// All that the library needs of a device. A backend serves one rank.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/system.hpp"
#include "warpwire/detail/engine_ring.hpp"
#include "warpwire/detail/kernel.hpp"
#include "warpwire/dtype.hpp"
#include "warpwire/error.hpp"
#include "warpwire/stream.hpp"

namespace warpwire::detail {

/// A call into a driver or the kernel failed.
class DriverError : public Error {
 public:
  DriverError(const std::string& call, const std::string& code, bool claims_no_memory)
      : Error(call + " failed with " + code + "."), claims_no_memory_(claims_no_memory) {}

  /// Drivers say so for other troubles too, so it is checked against the free bytes before it is passed on.
  bool claims_no_memory() const { return claims_no_memory_; }

 private:
  bool claims_no_memory_;
};

struct DeviceInfo {
  std::string backend;
  std::string name;
  /// The same in every process of a host, and different for each device: a UUID or a KFD node, never an ordinal.
  std::string identity;
  int ordinal;        ///< Means nothing outside this process.
  int compute_units;  ///< SMs, CUs or cores.
  /// Which of them this rank may use. Ranks of one device compete only if it is equal: CPU ranks may be bound apart.
  std::string unit_pool;
  int max_resident_blocks;  ///< Of one kernel.
  int max_warps;            ///< In a block.
  int warp_size;
  std::size_t granularity;         ///< Of shareable allocations, and of where they are mapped.
  std::size_t max_dynamic_shared;  ///< Bytes for one block.
  int max_concurrent_streams;      ///< In one process. Work on further streams may queue behind unrelated work.
  std::string pci_address{};       ///< "0000:3b:00.0", or empty.
  std::string arch{};              ///< "sm_90" or "gfx942". Empty for the CPU.
  Dtype fp8 = Dtype::fp8_e4m3;     ///< What its kernels quantise to.
  int roomy_threads = 1024;        ///< See program.hpp.
};

/// Memory that another process can map. The handle keeps it alive.
struct Allocation {
  Descriptor handle;
  std::size_t bytes;
  std::shared_ptr<const void> origin{};  ///< For a backend that maps its own memory otherwise than a peer's.
};

/// An allocation that the caller made, and where it is mapped.
struct ForeignAllocation {
  Allocation allocation;
  std::byte* base;
};

/// Reserved addresses. What is mapped there stays alive until the range is destroyed, which may be after its backend.
class AddressRange {
 public:
  virtual ~AddressRange() = default;
  virtual std::byte* base() const = 0;
  /// Maps all `bytes` of an allocation on any device of this host.
  virtual void map(std::size_t offset, int handle, std::size_t bytes) = 0;
  /// Unmaps what was mapped at that offset, if anything, so that other memory can take its place.
  virtual void unmap(std::size_t offset) = 0;
  /// `map` for an allocation of this range's own backend.
  virtual void map_own(std::size_t offset, const Allocation& allocation) {
    map(offset, allocation.handle.get(), allocation.bytes);
  }
};

/// A zero-filled page of host memory that kernels can reach.
struct PinnedPage {
  static constexpr std::size_t kBytes = 128 << 10;

  std::shared_ptr<std::byte> host;
  std::byte* device;
};

struct HipImage {
  std::string_view arch;
  const void* code;
};

/// One source file's kernels, compiled ahead of time for every backend in the build.
struct Program {
  const char* name;
  KernelTable host;
  const void* cuda_image;
  std::span<const HipImage> hip_images;
};

struct LaunchShape {
  int blocks;
  int warps;
  std::size_t dynamic_shared_bytes = 0;
  /// The kernel begins with `await_previous_kernel`, so its launch may overlap the end of the one before.
  bool start_early = false;
};

/// Copies from this rank's device to one other, in order, and needs no compute unit. One thread at a time uses it.
class CopyEngine {
 public:
  struct Copy {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
  };
  /// Of an aligned word of 4 or 8 bytes, as a system-scope release of all that came before it.
  struct Store {
    std::byte* to;
    std::uint64_t value;
    std::size_t bytes;
  };

  virtual ~CopyEngine() = default;
  /// Starts the copies, in any order, and after them the stores, in theirs.
  virtual void submit(std::span<const Copy> copies, std::span<const Store> stores) = 0;
  /// Its later work comes after the other's work so far. Both are of one backend.
  virtual void follow(CopyEngine& other) = 0;
  virtual bool done() noexcept = 0;
};

/// Copies between the host's memory and the device's, and waits for that but for no kernel. One thread at a time uses
/// it.
class HostCopier {
 public:
  virtual ~HostCopier() = default;
  virtual void read(std::byte* to, const std::byte* device, std::size_t bytes) = 0;
  virtual void write(std::byte* device, const std::byte* from, std::size_t bytes) = 0;
};

/// Queues the captured work on a stream again.
using Graph = std::function<void(Stream)>;

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& device() const = 0;

  virtual std::size_t free_bytes() = 0;
  /// `bytes` is a multiple of the granularity. The memory needs `clear_new` before it is read.
  virtual Allocation allocate(std::size_t bytes) = 0;
  virtual void clear_new(std::byte* mapped, std::size_t bytes) = 0;
  /// Of memory that no queued work uses. It waits.
  virtual void zero(std::byte* memory, std::size_t bytes) = 0;
  virtual std::unique_ptr<AddressRange> reserve(std::size_t bytes) = 0;
  /// Nothing if `address` is not in shareable memory of this device.
  virtual std::optional<ForeignAllocation> export_foreign(void* address) = 0;
  /// Memory that peers never see, for work queued on `stream` from now on. It never waits for running kernels.
  virtual std::shared_ptr<std::byte> allocate_private(std::size_t bytes, Stream stream) = 0;
  virtual PinnedPage pinned_page() = 0;
  /// Whether kernels can use the address.
  virtual bool can_reach(const void* address) = 0;

  /// The rank's own stream, which synchronises with no other.
  virtual Stream stream() const = 0;
  virtual std::shared_ptr<const Stream> create_stream() = 0;
  /// Whether all threads of the process mean the same stream by this handle.
  virtual bool is_process_default(Stream stream) const = 0;
  /// Waits for the stream, and then for the copy.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  /// Copies from the host to memory that no queued work uses, and waits. It is legal during a capture, and no part of
  /// it.
  virtual void upload(std::byte* to, std::span<const std::byte> from) = 0;
  /// Between ranges of device memory, on a copy engine. It does not wait.
  virtual void queue_copy(std::byte* to, const std::byte* from, std::size_t bytes, Stream stream) = 0;
  /// `destination` is a device's hardware identity. Any thread may call it.
  virtual std::unique_ptr<CopyEngine> open_copy_engine(const std::string& destination) = 0;
  /// Null if the host can use the device's memory itself. The call may wait for running kernels.
  virtual std::unique_ptr<HostCopier> open_host_copier() { return nullptr; }
  /// kRingsPerLink for each of these identities, if kernels can drive the copy engines themselves. Else none.
  virtual std::vector<EngineRing> open_engine_rings(std::span<const std::string> /*destinations*/) { return {}; }
  /// For a thread of the library's own, on which another library may call the device's driver.
  virtual void prepare_thread() noexcept {}
  virtual void synchronize(Stream stream) = 0;
  /// Waits for all streams of this process on the device.
  virtual void synchronize_device() = 0;
  /// Whether `synchronize` would return, or throw, at once.
  virtual bool is_done(Stream stream) = 0;
  /// What is queued on `later` from now on runs after all that is queued on `earlier` so far.
  virtual void order(Stream earlier, Stream later) = 0;
  /// Whether the rank's own stream, and all that this backend queued on others, is done. Any thread may ask.
  virtual bool idle() noexcept = 0;
  virtual bool is_capturing(Stream stream) = 0;
  /// Records, and does not run, what `body` queues on `stream`.
  virtual Graph capture(Stream stream, const std::function<void()>& body) = 0;

  /// Nothing if the program has no such kernel for this device.
  virtual std::optional<KernelEntry> load(const Program& program, const char* kernel) = 0;
  /// Lets a kernel have as much dynamic shared memory as the device can give it.
  virtual void allow_dynamic_shared(KernelEntry kernel) = 0;
  /// Loads a kernel that the user compiled.
  virtual KernelEntry adopt(KernelEntry kernel) = 0;
  virtual void launch(KernelEntry kernel, LaunchShape shape, std::span<const KernelArgument> arguments,
                      Stream stream) = 0;

  /// For a kernel with one parameter.
  template <class Arguments>
  void launch_with(KernelEntry kernel, LaunchShape shape, Arguments arguments, Stream stream) {
    const KernelArgument argument{&arguments, sizeof arguments};
    launch(kernel, shape, {&argument, 1}, stream);
  }
};

struct BackendChoice {
  std::string name;  ///< Or "auto".
  std::optional<int> device;
  int index_on_host;  ///< The rank's place among those of its host.
  std::string sysfs = "/sys";
  std::uint64_t engine_ring_bytes = 1 << 20;  ///< A power of two, and at least kLeastEngineRingBytes.
};

using BackendFactory = std::function<std::unique_ptr<Backend>(const BackendChoice&)>;

std::unique_ptr<Backend> make_backend(const BackendChoice& choice);

struct RuntimeInfo {
  std::string file;
  std::string version;
  int devices;  ///< That this process sees.
};

/// Of backend "cuda" or "hip". Throws as `make_backend` does if the build or the machine lacks it.
RuntimeInfo runtime_of(const std::string& backend);

/// `Backend::load` for a kernel that every device has.
KernelEntry load_required(Backend& backend, const Program& program, const char* kernel);

}  // namespace warpwire::detail
