#include "common/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "gradwire/error.hpp"

namespace gradwire {
namespace {

std::string shift_letters(std::string_view text, char from, char to) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= from && letter < from + 26) letter = static_cast<char>(letter - from + to);
  }
  return result;
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lowercase(std::string_view text) { return shift_letters(text, 'A', 'a'); }

std::string uppercase(std::string_view text) { return shift_letters(text, 'a', 'A'); }

std::optional<double> parse_number(std::string_view text) {
  text = trim(text);
  if (text.empty()) return std::nullopt;
  double value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

std::size_t parse_choice(std::string_view what, std::string_view text,
                         std::span<const std::string_view> choices) {
  const auto found = std::find(choices.begin(), choices.end(), lowercase(trim(text)));
  if (found == choices.end()) {
    throw InvalidArgument(
        fmt::format("unknown {} '{}': use one of {}", what, text, fmt::join(choices, ", ")));
  }
  return static_cast<std::size_t>(found - choices.begin());
}

void check_path(std::string_view path) {
  if (path.find('\0') != std::string_view::npos)
    throw InvalidArgument("a path must have no NUL in it");
}

}  // namespace gradwire
