// What ranks tell each other while they change who takes part.
#pragma once

#include "bootstrap/wire.hpp"

namespace warpwire::detail {

struct Ballot {
  enum class Kind : std::uint8_t { vote, step, commit, recall };

  static Ballot decode(std::string_view bytes, int size) {
    Reader reader(bytes);
    return {reader.integer<Kind>(), reader.integer<std::uint32_t>(), read_ranks(reader, size), read_ranks(reader, size),
            reader.text()};
  }

  std::string encode() const {
    Writer writer;
    writer.integer(static_cast<int>(kind)).integer(round).ranks(listed(lost)).ranks(listed(fenced));
    return writer.text(bytes).bytes();
  }

  Kind kind;
  std::uint32_t round;  ///< The generation that this recovery will begin.
  Ranks lost{};
  Ranks fenced{};  ///< Of those, the ones that are known never to carry on.
  std::string bytes{};
};

}  // namespace warpwire::detail
