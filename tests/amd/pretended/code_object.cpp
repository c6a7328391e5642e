#include "amd/pretended/code_object.hpp"

#include <elf.h>

#include <cstring>
#include <utility>

#include "amd/pretended/violation.hpp"
#include "base/arithmetic.hpp"

namespace warpwire::pretended {
namespace {

/// Any MessagePack value. A map's items are its keys and values in turn.
struct Packed {
  std::uint64_t number = 0;
  std::string_view text{};
  std::vector<Packed> items{};

  const Packed& operator[](std::string_view key) const {
    for (std::size_t at = 0; at + 1 < items.size(); at += 2) {
      if (items[at].text == key) return items[at + 1];
    }
    throw Violation(fmt::format("the code object's metadata has no {}", key));
  }
};

class Unpacker {
 public:
  explicit Unpacker(const char* bytes) : next_(bytes) {}

  Packed value() {
    const std::uint64_t tag = number(1);
    if (tag < 0x80) return {tag};
    if (tag < 0x90) return items(2 * (tag - 0x80));
    if (tag < 0xa0) return items(tag - 0x90);
    if (tag < 0xc0) return text(tag - 0xa0);
    if (tag == 0xc2 || tag == 0xc3) return {tag - 0xc2};
    if (tag >= 0xcc && tag <= 0xcf) return {number(1 << (tag - 0xcc))};
    if (tag >= 0xd9 && tag <= 0xdb) return text(number(1 << (tag - 0xd9)));
    if (tag == 0xdc) return items(number(2));
    if (tag == 0xde) return items(2 * number(2));
    throw Violation(fmt::format("the code object's metadata has a value of type {:#x}", tag));
  }

 private:
  std::uint64_t number(int bytes) {
    std::uint64_t result = 0;
    while (bytes-- > 0) result = result << 8 | static_cast<std::uint8_t>(*next_++);
    return result;
  }

  Packed text(std::size_t bytes) { return {.text = {std::exchange(next_, next_ + bytes), bytes}}; }

  Packed items(std::size_t count) {
    Packed list;
    while (list.items.size() < count) list.items.push_back(value());
    return list;
  }

  const char* next_;
};

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

Packed metadata_of(const char* image) {
  constexpr Elf64_Word kMetadataNote = 32;
  require(image != nullptr && std::memcmp(image, ELFMAG, SELFMAG) == 0, "the image is no ELF file");
  const auto file = read_at<Elf64_Ehdr>(image);
  require(file.e_machine == EM_AMDGPU && file.e_type == ET_DYN, "the image is no linked AMDGPU code object");
  for (int index = 0; index < file.e_phnum; ++index) {
    const auto segment = read_at<Elf64_Phdr>(image + file.e_phoff + index * sizeof(Elf64_Phdr));
    for (std::size_t at = segment.p_offset; segment.p_type == PT_NOTE && at < segment.p_offset + segment.p_filesz;) {
      const auto note = read_at<Elf64_Nhdr>(image + at);
      at += sizeof note + detail::round_up<std::size_t>(note.n_namesz, 4);
      if (note.n_type == kMetadataNote) return Unpacker(image + at).value();
      at += detail::round_up<std::size_t>(note.n_descsz, 4);
    }
  }
  throw Violation("the code object has no metadata");
}

}  // namespace

CodeObject CodeObject::read(const void* image) {
  const Packed metadata = metadata_of(static_cast<const char*>(image));
  // Such as "amdgcn-amd-amdhsa--gfx942:xnack-".
  std::string_view target = metadata["amdhsa.target"].text;
  target = target.substr(0, target.find(':'));
  CodeObject object{std::string(target.substr(target.rfind('-') + 1)), {}};
  for (const Packed& kernel : metadata["amdhsa.kernels"].items) {
    KernelFacts& facts = object.kernels[std::string(kernel[".name"].text)];
    facts = {{},
             kernel[".wavefront_size"].number,
             kernel[".max_flat_workgroup_size"].number,
             kernel[".group_segment_fixed_size"].number};
    for (const Packed& argument : kernel[".args"].items) {
      if (!argument[".value_kind"].text.starts_with("hidden_"))
        facts.parameter_bytes.push_back(argument[".size"].number);
    }
  }
  return object;
}

}  // namespace warpwire::pretended
