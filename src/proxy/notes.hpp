// What the ranks' proxies tell each other over the control connections.
#pragma once

#include "bootstrap/wire.hpp"

namespace warpwire::detail {

/// A rank asks for a peer's window when it first uses it, and releases it when it frees its own part.
struct Note {
  enum class Kind : std::uint8_t { ask, grant, refusal, release };

  static Note decode(std::string_view bytes) {
    Reader reader(bytes);
    return {reader.integer<Kind>(),
            reader.integer<std::uint64_t>(),
            reader.integer<std::uint64_t>(),
            reader.text(),
            reader.text(),
            reader.text()};
  }

  std::string encode() const {
    Writer writer;
    writer.integer(static_cast<int>(kind)).integer(static_cast<std::int64_t>(window));
    return writer.integer(static_cast<std::int64_t>(base)).text(medium).text(worker).text(text).bytes();
  }

  Kind kind;
  std::uint64_t window;    ///< Its serial.
  std::uint64_t base = 0;  ///< Its address in the granting process.
  std::string medium{};    ///< See Network::medium.
  std::string worker{};    ///< The address of the worker that serves the asker.
  std::string text{};      ///< Its key, or why it is refused.
};

}  // namespace warpwire::detail
