#include "bench/replay/profile.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <boost/tokenizer.hpp>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <optional>
#include <regex>
#include <span>

#include "common/text.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

struct BuiltIn {
  std::string_view name;
  std::string_view text;
};

constexpr BuiltIn kBuiltIn[] = {
#include "built_in_profiles.inc"
};

constexpr std::size_t kMaxFileBytes = 16 << 20;
constexpr double kMaxCount = 1e18;
constexpr std::array<std::string_view, 3> kColumns = {"tensor", "elements", "forward_macs"};

/// Where each of kColumns stands.
using Positions = std::array<std::size_t, kColumns.size()>;

struct CsvRecord {
  std::size_t line = 0;
  std::vector<std::string> fields{};
  bool unclosed = false;
};

/// Without the blank lines, and those that start with "#".
std::vector<CsvRecord> split_csv(const std::vector<std::string>& lines, char delimiter) {
  using Separator = boost::escaped_list_separator<char>;
  std::vector<CsvRecord> records;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    CsvRecord record{.line = i + 1, .unclosed = std::ranges::count(lines[i], '"') % 2 == 1};
    for (const std::string& field : boost::tokenizer(lines[i], Separator("", {delimiter}, "\""))) {
      record.fields.emplace_back(trim(field));
    }
    if (lines[i].starts_with('#') || std::ranges::all_of(record.fields, &std::string::empty))
      continue;
    records.push_back(std::move(record));
  }
  return records;
}

/// By its name, or in any language by its numbers.
bool is_total(const ProfileEntry& entry, const ProfileEntry& sum, std::size_t rows_above) {
  static const std::regex kName(R"(\W*((grand|sub)\W*)?(totals?|sum)(\W*| [^._]*))",
                                std::regex::icase);
  return (entry.tensor.size() < 64 && std::regex_match(entry.tensor, kName)) ||
         (rows_above > 2 && sum.forward_macs > 0 && entry.elements == sum.elements &&
          entry.forward_macs == sum.forward_macs);
}

[[noreturn]] void refuse(const CsvRecord& record, std::string_view cause) {
  throw InvalidArgument(fmt::format("line {}: {}", record.line, cause));
}

std::optional<Positions> read_header(const CsvRecord& record) {
  std::vector<std::string> names;
  for (const std::string& field : record.fields) {
    std::string& name = names.emplace_back(lowercase(field));
    std::replace(name.begin(), name.end(), ' ', '_');
    std::replace(name.begin(), name.end(), '-', '_');
  }
  Positions positions{};
  for (std::size_t column = 0; column < kColumns.size(); ++column) {
    const auto found = std::find(names.begin(), names.end(), kColumns[column]);
    if (found == names.end()) return std::nullopt;
    if (std::count(found, names.end(), *found) > 1) {
      refuse(record, fmt::format("there are two columns named {}", *found));
    }
    positions[column] = found - names.begin();
  }
  return positions;
}

/// "1,234,567" without its marks, or `text` itself if it is not grouped in threes by `mark`.
std::string ungroup(const std::string& text, std::string_view mark) {
  std::size_t at = text.find(mark);
  if (at == 0 || at > 3 || text[0] == '0') return text;
  std::string digits = text.substr(0, at);
  for (; at < text.size(); at += mark.size() + 3) {
    if (text.compare(at, mark.size(), mark) != 0 || at + mark.size() + 3 > text.size()) return text;
    digits += text.substr(at + mark.size(), 3);
  }
  return digits.find_first_not_of("0123456789") == std::string::npos ? digits : text;
}

std::uint64_t read_count(const CsvRecord& record, std::size_t position, std::string_view column,
                         char delimiter) {
  const std::string& field = record.fields[position];
  std::string text = field;
  for (const char* mark : {",", ".", " ", "'", "_", "\u00A0", "\u202F"}) {
    const std::string digits = ungroup(field, mark);
    if (digits == field) continue;
    // Where the mark may be a decimal one, 64.000 is a whole number in two ways.
    const bool may_be_decimal = *mark == '.' || (*mark == ',' && delimiter != ',');
    if (may_be_decimal && digits.size() <= 6 && digits.ends_with("000")) {
      refuse(record, fmt::format("{} is '{}', which may mean {} or {}: write digits alone", column,
                                 field, digits.substr(0, digits.size() - 3), digits));
    }
    text = digits;
  }
  if (delimiter != ',') std::replace(text.begin(), text.end(), ',', '.');
  const auto number = parse_number(text.starts_with('+') ? text.substr(1) : text);
  if (!number || *number != std::floor(*number) || *number < 0 || *number > kMaxCount) {
    refuse(record, fmt::format("{} is '{}': expected a whole number from 0 to {}", column, field,
                               kMaxCount));
  }
  return static_cast<std::uint64_t>(*number);
}

Profile read_entries(std::span<const CsvRecord> records, const Positions& at, char delimiter) {
  const std::size_t columns = records[0].fields.size();
  Profile profile;
  ProfileEntry sum{};
  for (const CsvRecord& record : records.subspan(1)) {
    if (record.unclosed) refuse(record, "a quote is never closed, or a cell has a line break");
    if (record.fields == records[0].fields) continue;
    const std::size_t fields = record.fields.size();
    const auto surplus = std::span(record.fields).subspan(std::min(columns, fields));
    if (fields <= *std::max_element(at.begin(), at.end()) ||
        std::any_of(surplus.begin(), surplus.end(), [](auto& field) { return !field.empty(); })) {
      refuse(record, fmt::format("expected {} fields like the header, not {}", columns, fields));
    }
    const std::string& tensor = record.fields[at[0]];
    if (tensor.empty()) refuse(record, "the tensor has no name");
    const ProfileEntry entry{tensor, read_count(record, at[1], kColumns[1], delimiter),
                             read_count(record, at[2], kColumns[2], delimiter)};
    if (is_total(entry, sum, profile.size())) {
      refuse(record, fmt::format("'{}' looks like a row of totals: remove it", tensor));
    }
    sum.elements += entry.elements;
    sum.forward_macs += entry.forward_macs;
    profile.push_back(entry);
  }
  const auto any = [&](std::uint64_t ProfileEntry::*field) {
    return std::any_of(profile.begin(), profile.end(), [&](auto& entry) { return entry.*field; });
  };
  if (!any(&ProfileEntry::elements)) refuse(records[0], "no tensor with elements follows");
  if (!any(&ProfileEntry::forward_macs)) refuse(records[0], "forward_macs is 0 in every row");
  return profile;
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kMaxFileBytes + 1, '\0');
  file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  if (file.good()) throw InvalidArgument("over 16 MiB, which is too large for a profile");
  if (!file.eof()) {
    throw InvalidArgument(fmt::format("{}. The built-in profiles are {}", std::strerror(errno),
                                      fmt::join(built_in_profiles(), ", ")));
  }
  bytes.resize(file.gcount());
  return bytes;
}

}  // namespace

std::vector<std::string> built_in_profiles() {
  std::vector<std::string> names;
  for (const BuiltIn& profile : kBuiltIn) names.emplace_back(profile.name);
  return names;
}

Profile load_profile(const std::string& name) {
  for (const BuiltIn& profile : kBuiltIn) {
    if (profile.name == name) return parse_profile(profile.text);
  }
  try {
    return parse_profile(read_file(name));
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("profile '{}': {}", name, error.what()));
  }
}

Profile parse_profile(std::string_view bytes) {
  if (bytes.find('\0') != std::string_view::npos) {
    throw InvalidArgument("it is UTF-16, or no text at all: save it as \"CSV UTF-8\"");
  }
  std::string text(bytes);
  boost::erase_all(text, "\uFEFF");
  boost::replace_all(text, "\r\n", "\n");
  std::vector<std::string> lines;
  boost::split(lines, text, boost::is_any_of("\r\n"));
  for (const char delimiter : {',', ';', '\t', '|'}) {
    const std::vector<CsvRecord> records = split_csv(lines, delimiter);
    for (std::size_t i = 0; i < records.size(); ++i) {
      if (const auto positions = read_header(records[i])) {
        return read_entries(std::span(records).subspan(i), *positions, delimiter);
      }
    }
  }
  throw InvalidArgument(
      fmt::format("no line is a CSV header with the columns {}", fmt::join(kColumns, ", ")));
}

}  // namespace gradwire::bench
