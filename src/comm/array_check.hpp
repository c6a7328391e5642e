#pragma once

#include <fmt/format.h>

#include "backend/backend.hpp"

namespace warpwire::detail {

struct ByteRange {
  const void* data;
  std::size_t bytes;

  bool overlaps(ByteRange other) const {
    const auto start = reinterpret_cast<std::uintptr_t>(data);
    const auto other_start = reinterpret_cast<std::uintptr_t>(other.data);
    return bytes != 0 && other.bytes != 0 && start < other_start + other.bytes && other_start < start + bytes;
  }
};

/// Refuses the arrays of one call that would crash its kernel or race with it.
struct ArrayCheck {
  /// `written` and `also_written` are the parts of the workspace that the call writes or shows to peers.
  /// `on_the_device` says that the caller has made sure of where the arrays are.
  ArrayCheck(Backend& backend, Stream stream, const char* operation, ByteRange written, bool on_the_device,
             ByteRange also_written = {})
      // Memory that a graph allocates is unknown to the driver until the graph runs.
      : backend_(backend),
        operation_(operation),
        written_(written),
        also_written_(also_written),
        ask_driver_(!on_the_device && !backend.is_capturing(stream)) {}

  void operator()(const char* name, ByteRange array, std::size_t alignment) const {
    if (array.bytes == 0) return;
    const auto refuse = [&](std::string_view trouble) {
      throw InvalidArgument(
          fmt::format("{}: {} ({} bytes at {}) {}.", operation_, name, array.bytes, array.data, trouble));
    };
    if (array.data == nullptr) refuse("is null");
    if (reinterpret_cast<std::uintptr_t>(array.data) % alignment != 0) {
      refuse(fmt::format("is not aligned to its {}-byte elements", alignment));
    }
    if (array.overlaps(written_) || array.overlaps(also_written_))
      refuse("overlaps buffers of this exchange that the call uses. Copy it elsewhere first");
    if (ask_driver_ && !backend_.can_reach(array.data)) refuse("is not in memory that this rank's GPU can reach");
  }

 private:
  Backend& backend_;
  const char* operation_;
  ByteRange written_;
  ByteRange also_written_;
  bool ask_driver_;
};

}  // namespace warpwire::detail
