#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backend/backend.hpp"

namespace warpwire::detail {

/// Keeps device memory that its owner has dropped until the rank's queued work is done. So a destructor neither
/// waits for a kernel, which may be waiting for a peer, nor unmaps memory under it.
class Reclaimer : public std::enable_shared_from_this<Reclaimer> {
 public:
  explicit Reclaimer(Backend& backend) : backend_(&backend) {}

  /// The same object, whose last owner hands it over to the reclaimer.
  template <class T>
  std::shared_ptr<T> guard(std::shared_ptr<T> object) {
    T* address = object.get();
    return {address,
            [self = shared_from_this(), object = std::move(object)](T*) mutable { self->retire(std::move(object)); }};
  }

  /// Frees what has been dropped, if the rank is idle.
  void collect() noexcept { retire(nullptr); }

  /// For when the backend has finished its last work. Memory is then freed as soon as it is dropped.
  void detach() noexcept {
    {
      const std::lock_guard lock(mutex_);
      backend_ = nullptr;
    }
    collect();
  }

 private:
  void retire(std::shared_ptr<const void> object) noexcept {
    std::vector<std::shared_ptr<const void>> freed;  // Destroyed after the lock, as these may retire more.
    const std::lock_guard lock(mutex_);
    if (object) retired_.push_back(std::move(object));
    if (!retired_.empty() && (backend_ == nullptr || backend_->idle())) freed.swap(retired_);
  }

  std::mutex mutex_;
  Backend* backend_;
  std::vector<std::shared_ptr<const void>> retired_;
};

}  // namespace warpwire::detail
