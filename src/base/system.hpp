// Small wrappers round the operating system.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace warpwire::detail {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// "ENOENT: No such file or directory"
std::string describe_errno(int code);
/// Throws an Error that names the call and errno.
[[noreturn]] void throw_system_error(std::string_view call);

/// Raises the soft limit on open files to `count`, as far as the hard limit allows.
void allow_open_files(std::size_t count);

/// An environment variable. Empty counts as unset.
std::optional<std::string> setting(const char* name);
/// Throws InvalidArgument if it is set to anything but an integer.
std::optional<int> integer_setting(const char* name);

/// The first line of a file, or nothing if it cannot be read.
std::string first_line_of(const std::string& path);

/// Equal in processes that share a kernel and a network namespace, and so can pass descriptors to each other.
const std::string& host_identity();

std::string random_bytes(std::size_t count);
std::string to_hex(std::string_view bytes);

/// An object that is never destroyed, since the library's threads may still use it while the process exits.
template <class T>
T& immortal() {
  static T* const object = new T;
  return *object;
}

}  // namespace warpwire::detail
