#include "base/libraries.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>

namespace warpwire::detail {
namespace {

namespace fs = std::filesystem;

/// A wheel may put a hash after the name, as in libfoo-1a2b3c4d.so.1.
bool is_copy_of(const fs::path& file, std::string_view library) {
  const std::string name = file.filename();
  return name.starts_with(library) && (name[library.size()] == '.' || name[library.size()] == '-') &&
         name.find(".so", library.size()) != std::string::npos;
}

}  // namespace

fs::path file_of(const void* function) {
  Dl_info info{};
  return dladdr(function, &info) != 0 ? info.dli_fname : "";
}

fs::path own_library_folder() { return resolved(file_of(reinterpret_cast<const void*>(&is_copy_of)).parent_path()); }

fs::path library_file(void* handle) {
  link_map* entry = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) == 0 ? resolved(entry->l_name) : "";
}

std::vector<fs::path> loaded_copies(std::string_view library) {
  std::vector<fs::path> files;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* list) {
        static_cast<std::vector<fs::path>*>(list)->emplace_back(info->dlpi_name);
        return 0;
      },
      &files);
  std::erase_if(files, [&](const fs::path& file) { return !is_copy_of(file, library); });
  return files;
}

std::vector<fs::path> copies_in(const fs::path& folder, std::string_view library) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::error_code dangling;
    if (is_copy_of(*entry, library) && entry->exists(dangling)) files.push_back(*entry);
  }
  std::ranges::sort(files);
  return files;
}

std::vector<fs::path> search_folders(void* handle) {
  Dl_serinfo size{};
  if (dlinfo(handle, RTLD_DI_SERINFOSIZE, &size) != 0) return {};
  std::vector<Dl_serinfo> room(size.dls_size / sizeof size + 1, size);
  if (dlinfo(handle, RTLD_DI_SERINFO, room.data()) != 0) return {};
  const Dl_serpath* entries = room.front().dls_serpath;
  std::vector<fs::path> folders;
  folders.reserve(size.dls_cnt);
  for (unsigned index = 0; index < size.dls_cnt; ++index) folders.emplace_back(entries[index].dls_name);
  return folders;
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(path, error);
  return error ? path : real;
}

bool is_same_file(const fs::path& first, const fs::path& second) {
  std::error_code ignored;
  return fs::equivalent(first, second, ignored);
}

}  // namespace warpwire::detail
