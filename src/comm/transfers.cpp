// The host's stream-ordered put, get and wait_signal.
#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"
#include "comm/transfer_arguments.hpp"
#include "comm/window_memory.hpp"

namespace warpwire {
namespace detail {
namespace {

/// One put or get.
class Transfer {
 public:
  Transfer(CommState& comm, const char* operation, int peer, Path path, OptionalStream stream)
      : comm_(comm), operation_(operation), peer_(peer), path_(path), stream_(comm.stream_for(stream)) {
    if (peer < 0 || peer >= comm.size()) refuse(fmt::format("rank {} is not in [0, {})", peer, comm.size()));
    if (path != Path::automatic && path != Path::direct && path != Path::copy_engine) {
      throw Unsupported(fmt::format("{}: this build has only the direct and copy-engine paths.", operation));
    }
    if (comm.control().address_of(peer) == nullptr) {
      throw Unsupported(fmt::format("{}: rank {} is on another node, and rank {} reaches only {}.", operation, peer,
                                    comm.rank(), name_ranks(comm.membership().team(Team::local))));
    }
  }

  /// Checks both ends, and gives the peer's.
  std::byte* resolve(const Window& window, std::size_t offset, const void* local, std::size_t bytes) const {
    const WindowHandle handle = window.handle();
    if (handle.communicator != comm_.handle().control.communicator)
      refuse("the window belongs to another communicator");
    if (offset > handle.nbytes || bytes > handle.nbytes - offset) {
      refuse(fmt::format("{} bytes at offset {} do not lie in a window of {}", bytes, offset, handle.nbytes));
    }
    if (bytes != 0 && !comm_.windows().holding(local, bytes)) {
      refuse(fmt::format("the {} local bytes at {} are not in this rank's part of a window. Use a view of one", bytes,
                         local));
    }
    std::byte* remote = comm_.windows().with_id(handle.id)->address_of(peer_) + offset;
    const auto [low, high] =
        std::minmax({reinterpret_cast<std::uintptr_t>(remote), reinterpret_cast<std::uintptr_t>(local)});
    if (high - low < bytes) refuse(fmt::format("the two ranges of {} bytes overlap", bytes));
    return remote;
  }

  void queue(std::byte* to, const std::byte* from, std::size_t bytes, std::optional<int> signal) const {
    if (signal && (*signal < 0 || *signal >= kSignalSlots)) {
      refuse(fmt::format("signal slot {} is not in [0, {})", *signal, kSignalSlots));
    }
    const int slot = signal.value_or(kNoSlot);
    const std::size_t bytes_per_block = comm_.backend().device().warp_size == 1 ? 1 << 20 : 32 << 10;
    const auto blocks = static_cast<int>(std::clamp<std::size_t>(bytes / bytes_per_block, 1, comm_.block_share()));
    if (path_ == Path::copy_engine) {
      // The stream gives the order, so the host needs no proxy.
      if (bytes != 0) comm_.backend().queue_copy(to, from, bytes, stream_);
    } else if (blocks > 1) {
      launch(blocks, {comm_.handle(), to, from, bytes, peer_, kNoSlot});
    } else {
      return launch(1, {comm_.handle(), to, from, bytes, peer_, slot});
    }
    if (signal) launch(1, {comm_.handle(), nullptr, nullptr, 0, peer_, slot});
  }

 private:
  void refuse(const std::string& trouble) const { throw InvalidArgument(fmt::format("{}: {}.", operation_, trouble)); }

  void launch(int blocks, const TransferArguments& arguments) const {
    const auto warps =
        static_cast<int>(std::clamp<std::size_t>(arguments.bytes / 512, 1, comm_.backend().device().max_warps));
    comm_.backend().launch_with(comm_.kernels().transfer, {blocks, warps}, arguments, stream_);
  }

  CommState& comm_;
  const char* operation_;
  int peer_;
  Path path_;
  Stream stream_;
};

}  // namespace
}  // namespace detail

void Communicator::put(const Window& window, int peer, const void* src, std::size_t nbytes, const PutOptions& options) {
  detail::CommState& comm = *detail::state_of(*this);
  comm.run_or_tell_peers([&] {
    const detail::Transfer transfer(comm, "put", peer, options.path, options.stream);
    transfer.queue(transfer.resolve(window, options.offset, src, nbytes), static_cast<const std::byte*>(src), nbytes,
                   options.signal);
  });
}

void Communicator::get(const Window& window, int peer, void* dst, std::size_t nbytes, const GetOptions& options) {
  detail::CommState& comm = *detail::state_of(*this);
  comm.run_or_tell_peers([&] {
    const detail::Transfer transfer(comm, "get", peer, options.path, options.stream);
    transfer.queue(static_cast<std::byte*>(dst), transfer.resolve(window, options.offset, dst, nbytes), nbytes, {});
  });
}

void Communicator::wait_signal(int source, int slot, std::uint64_t at_least, OptionalStream stream) {
  detail::CommState& comm = *detail::state_of(*this);
  comm.run_or_tell_peers([&] {
    if (source < 0 || source >= comm.size() || slot < 0 || slot >= kSignalSlots) {
      throw InvalidArgument(fmt::format("wait_signal: source={} must be in [0, {}), and slot={} in [0, {}).", source,
                                        comm.size(), slot, kSignalSlots));
    }
    comm.backend().launch_with(comm.kernels().wait_for_signal, {1, 1},
                               detail::WaitArguments{comm.handle(), source, slot, at_least}, comm.stream_for(stream));
  });
}

}  // namespace warpwire
