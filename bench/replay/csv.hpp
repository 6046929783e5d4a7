// Splits CSV text into fields, as programs and spreadsheets write it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradwire::bench {

struct CsvRecord {
  /// The line on which it starts, from 1.
  int line = 0;
  /// Unquoted and trimmed.
  std::vector<std::string> fields;
  /// Whether the text ended inside quotes.
  bool unclosed = false;
};

/// Drops a byte-order mark, and makes every line end in "\n". UTF-16 is narrowed, with "?" for
/// what is not ASCII.
std::string normalize_text(std::string_view bytes);

/// The records of normalised text, without the blank ones and the lines that start with "#".
std::vector<CsvRecord> split_csv(std::string_view text, char delimiter);

}  // namespace gradwire::bench
