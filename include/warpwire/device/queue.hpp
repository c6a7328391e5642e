// What carries a channel's posts where the kernel does not copy by itself.
#pragma once

#include "warpwire/device/proxy_queue.hpp"

#if defined(WW_HAS_SDMA)
#include "warpwire/device/engine_queue.hpp"
#endif

namespace warpwire {
inline namespace WW_TARGET {
namespace posting {

#if defined(WW_HAS_SDMA)

/// The copy engine's own ring if the rank has one, and else the proxy. ProxyQueue states the contract.
class Queue {
 public:
  WW_DEVICE Queue(const detail::CommHandle& comm, int peer, int queue, bool of_engine)
      : comm_(comm),
        proxy_(comm, peer, queue),
        engine_(comm, peer, queue),
        by_engine_(of_engine && comm.engine_rings != nullptr) {}

  /// Lanes may differ in their paths, and all take part in both reservations.
  template <class Group, class Locate>
  WW_DEVICE bool post(Group group, bool wanted, const detail::Request& request, Locate locate) const {
    const bool posted = proxy_.post(group, wanted && !by_engine_, request);
    return engine_.post(group, wanted && by_engine_ ? EngineOrder(comm_.control, request, locate()) : EngineOrder()) &&
           posted;
  }

  WW_DEVICE Backlog backlog() const { return by_engine_ ? engine_.backlog() : proxy_.backlog(); }
  WW_DEVICE bool await(std::uint64_t end) const { return by_engine_ ? engine_.await(end) : proxy_.await(end); }

 private:
  const detail::CommHandle& comm_;
  ProxyQueue proxy_;
  EngineQueue engine_;
  bool by_engine_;
};

#else

struct Queue : ProxyQueue {
  WW_DEVICE Queue(const detail::CommHandle& comm, int peer, int queue, bool /*of_engine*/)
      : ProxyQueue(comm, peer, queue) {}

  /// `locate` gives the transfer's Ends, which the proxy works out for itself.
  template <class Group, class Locate>
  WW_DEVICE bool post(Group group, bool wanted, const detail::Request& request, Locate /*locate*/) const {
    return ProxyQueue::post(group, wanted, request);
  }
};

#endif

}  // namespace posting
}  // namespace WW_TARGET
}  // namespace warpwire
