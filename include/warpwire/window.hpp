#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>

#include "warpwire/detail/handles.hpp"

namespace warpwire {

class Window;

namespace detail {
struct WindowState;
/// A second owner of the same window.
Window share(const Window& window);
const WindowState& state_of(const Window& window);
}  // namespace detail

/// Device memory, kept mapped for as long as any copy of the view lives.
class View {
 public:
  View() = default;
  View(std::shared_ptr<std::byte> data, std::size_t nbytes) : data_(std::move(data)), nbytes_(nbytes) {}

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }
  std::size_t nbytes() const { return nbytes_; }

 private:
  std::shared_ptr<std::byte> data_;
  std::size_t nbytes_ = 0;
};

/// Memory of the same size on every rank, which local peers reach by load and store.
class Window {
 public:
  explicit Window(std::shared_ptr<const detail::WindowState> state) : state_(std::move(state)) {}
  Window(Window&&) noexcept = default;
  Window& operator=(Window&&) noexcept = default;
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() = default;

  std::size_t nbytes() const;

  /// This rank's memory, or a local peer's.
  View view(std::optional<int> rank = {}) const;

  /// What a kernel's `DeviceWindow` parameter takes.
  detail::WindowHandle handle() const;

  /// Local, and never waits. Peers keep their access to this rank's memory; over the network, those that have used it.
  void close() noexcept { state_.reset(); }

 private:
  friend Window detail::share(const Window& window);
  friend const detail::WindowState& detail::state_of(const Window& window);

  const detail::WindowState& state() const;

  std::shared_ptr<const detail::WindowState> state_;
};

}  // namespace warpwire
