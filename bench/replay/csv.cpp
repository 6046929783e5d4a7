#include "bench/replay/csv.hpp"

#include <algorithm>

#include "common/text.hpp"

namespace gradwire::bench {
namespace {

std::string narrow_utf16(std::string_view bytes, bool little_endian) {
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    const auto low = static_cast<unsigned char>(bytes[at + (little_endian ? 0 : 1)]);
    const char high = bytes[at + (little_endian ? 1 : 0)];
    text += high == 0 && low < 0x80 ? static_cast<char>(low) : '?';
  }
  return text;
}

/// Consumes one record from the front of `text`, and counts the lines that it spans.
CsvRecord take_record(std::string_view& text, char delimiter, int& line) {
  CsvRecord record;
  record.line = line;
  std::string field;
  bool quoted = false;
  while (!text.empty()) {
    const char next = text.front();
    text.remove_prefix(1);
    if (next == '\n') ++line;
    if (next == '"' && quoted && text.starts_with('"')) {
      field += next;
      text.remove_prefix(1);
    } else if (next == '"' && (quoted || trim(field).empty())) {
      quoted = !quoted;
    } else if (next == '\n' && !quoted) {
      break;
    } else if (next == delimiter && !quoted) {
      record.fields.emplace_back(trim(field));
      field.clear();
    } else {
      field += next;
    }
  }
  record.fields.emplace_back(trim(field));
  record.unclosed = quoted;
  return record;
}

}  // namespace

std::string normalize_text(std::string_view bytes) {
  std::string narrowed;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    narrowed = narrow_utf16(bytes.substr(2), bytes[0] == '\xFF');
    bytes = narrowed;
  } else if (bytes.starts_with("\xEF\xBB\xBF")) {
    bytes.remove_prefix(3);
  }
  std::string text;
  char previous = 0;
  for (const char next : bytes) {
    if (next != '\n' || previous != '\r') text += next == '\r' ? '\n' : next;
    previous = next;
  }
  return text;
}

std::vector<CsvRecord> split_csv(std::string_view text, char delimiter) {
  std::vector<CsvRecord> records;
  for (int line = 1; !text.empty();) {
    if (text.starts_with('#')) text.remove_prefix(std::min(text.find('\n'), text.size()));
    CsvRecord record = take_record(text, delimiter, line);
    const auto is_empty = [](const std::string& field) { return field.empty(); };
    if (!std::all_of(record.fields.begin(), record.fields.end(), is_empty)) {
      records.push_back(std::move(record));
    }
  }
  return records;
}

}  // namespace gradwire::bench
