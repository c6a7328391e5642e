#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "base/system.hpp"

namespace warpwire::detail {
namespace {

// Not in spdlog's registry, which belongs to the application.
struct Logger : spdlog::logger {
  Logger() : spdlog::logger("warpwire", std::make_shared<spdlog::sinks::stderr_sink_mt>()) {
    set_level(spdlog::level::from_str(setting("WARPWIRE_LOG").value_or("warn")));
  }
};

}  // namespace

void log_info(std::string_view message) { immortal<Logger>().info(message); }
void log_warning(std::string_view message) { immortal<Logger>().warn(message); }

}  // namespace warpwire::detail
