#include "runtime/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <memory>

namespace gradwire {

Log make_stderr_log(int rank, const std::string& level) {
  const auto logger = std::make_shared<spdlog::logger>(
      "gradwire rank " + std::to_string(rank), std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("[%H:%M:%S.%e] [%n] [%l] %v");
  logger->set_level(spdlog::level::from_str(level));
  return [logger](Severity severity, std::string_view message) {
    constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                    spdlog::level::err};
    logger->log(kLevels.at(static_cast<std::size_t>(severity)),
                spdlog::string_view_t(message.data(), message.size()));
  };
}

}  // namespace gradwire
