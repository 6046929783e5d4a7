// Where a rank's messages go. Production logs through spdlog, whose headers this keeps in one file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace gradwire {

enum class Severity : std::uint8_t { kDebug, kInfo, kWarning, kError };

using Log = std::function<void(Severity, std::string_view)>;

/// Writes lines that name `rank` to stderr. `level` is a value of the log_level setting.
Log make_stderr_log(int rank, const std::string& level);

}  // namespace gradwire
