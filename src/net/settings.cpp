#include "net/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "base/system.hpp"
#include "warpwire/error.hpp"

namespace warpwire {
namespace {

constexpr std::array<std::string_view, 4> kConnections{"all", "nodes", "rail", "none"};

void settle(std::optional<int>& value, const char* option, const char* variable, int least, int most) {
  const char* origin = value ? option : variable;
  if (!value) value = detail::integer_setting(variable);
  if (value && (*value < least || *value > most))
    throw InvalidArgument(fmt::format("Communicator: {}={} is not in [{}, {}].", origin, *value, least, most));
}

}  // namespace

std::string_view connections_name(Connections connections) {
  const auto index = static_cast<std::size_t>(connections);
  if (index >= kConnections.size())
    throw InvalidArgument(fmt::format("{} is not a Connections.", static_cast<int>(connections)));
  return kConnections[index];
}

Connections detail::parse_connections(std::string_view name) {
  const auto index = std::ranges::find(kConnections, name) - kConnections.begin();
  if (index == std::ssize(kConnections))
    throw InvalidArgument(
        fmt::format(R"(connections="{}" is none of "{}".)", name, fmt::join(kConnections, R"(", ")")));
  return static_cast<Connections>(index);
}

NetworkOptions detail::with_environment(NetworkOptions options) {
  if (const auto name = setting("WARPWIRE_CONNECTIONS"); name && !options.connections)
    options.connections = parse_connections(*name);
  if (options.devices.empty()) {
    std::istringstream names(setting("WARPWIRE_NET_DEVICES").value_or(""));
    for (std::string name; std::getline(names, name, ',');) options.devices.push_back(name);
  }
  if (options.interface.empty()) options.interface = setting("WARPWIRE_INTERFACE").value_or("");
  settle(options.service_level, "service_level", "WARPWIRE_SERVICE_LEVEL", 0, 15);
  settle(options.traffic_class, "traffic_class", "WARPWIRE_TRAFFIC_CLASS", 0, 255);
  settle(options.proxy_threads, "proxy_threads", "WARPWIRE_PROXY_THREADS", 1, kMaxProxyThreads);
  return options;
}

}  // namespace warpwire
