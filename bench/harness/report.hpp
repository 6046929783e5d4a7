// A command's findings: printed by rank 0 as they come, and kept for --json.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "gradwire/runtime.hpp"

namespace gradwire::bench {

struct Cell {
  /// The name in JSON, with its unit: "time_us".
  std::string key;
  /// The two lines above the column. With no heading, the cell appears in JSON alone.
  std::string heading;
  std::string unit;
  /// An unset number was not measured: "-" in the table, null in JSON.
  std::variant<std::optional<double>, std::string> value;
  int decimals = 0;
  std::size_t width = 8;
};

using Row = std::vector<Cell>;

/// `value` times `factor`, if it is set.
inline std::optional<double> scaled(std::optional<double> value, double factor) {
  return value ? std::optional(*value * factor) : std::nullopt;
}

/// Every rank makes the same calls.
class Report {
 public:
  Report(std::vector<std::string> command_line, bool prints);

  /// Records the job and its settings, and prints them in one line.
  void describe(const Info& info);
  /// A line for the reader of the table.
  void note(std::string_view text) const;
  /// Prints headings first if they differ from the last row's.
  void add(Row row);

  [[nodiscard]] std::string json() const;

 private:
  std::vector<std::string> command_line_;
  bool prints_;
  std::optional<Info> info_;
  std::vector<Row> rows_;
  std::string headings_;
};

}  // namespace gradwire::bench
