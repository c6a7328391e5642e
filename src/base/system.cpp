#include "base/system.hpp"

#include <fmt/format.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <fstream>
#include <system_error>

#include "warpwire/error.hpp"

namespace warpwire::detail {

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

std::string describe_errno(int code) {
  const char* name = strerrorname_np(code);
  return fmt::format("{}: {}", name != nullptr ? name : std::to_string(code), std::generic_category().message(code));
}

void throw_system_error(std::string_view call) {
  const int code = errno;
  throw Error(fmt::format("{} failed with {}.{}", call, describe_errno(code),
                          code == EMFILE ? " Raise the limit with `ulimit -n`." : ""));
}

void allow_open_files(std::size_t count) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= count) return;
  limit.rlim_cur = std::min<rlim_t>(count, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::optional<std::string> setting(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == 0) return std::nullopt;
  return value;
}

std::optional<int> integer_setting(const char* name) {
  const auto text = setting(name);
  if (!text) return std::nullopt;
  int value = 0;
  const char* end = text->data() + text->size();
  if (const auto result = std::from_chars(text->data(), end, value); result.ec != std::errc{} || result.ptr != end) {
    throw InvalidArgument(fmt::format("{}=\"{}\" is not an integer.", name, *text));
  }
  return value;
}

std::string first_line_of(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

const std::string& host_identity() {
  struct Identity {
    Identity() {
      struct stat network{};
      stat("/proc/self/ns/net", &network);
      char name[256] = {};
      gethostname(name, sizeof name - 1);
      // Guests restored from one snapshot share a boot id, so the name counts too.
      text = fmt::format("{}/{}/{}", name, first_line_of("/proc/sys/kernel/random/boot_id"), network.st_ino);
    }
    std::string text;
  };
  return immortal<Identity>().text;
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, 0);
  if (getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) throw_system_error("getrandom");
  return bytes;
}

std::string to_hex(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

}  // namespace warpwire::detail
