// Reading the words and numbers that users type, the same way in every parser and locale.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace gradwire {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
std::string uppercase(std::string_view text);

/// The number that all of `text` spells, if it does. "nan" and "inf" count as numbers.
std::optional<double> parse_number(std::string_view text);

/// The index of `text` in `choices`, in any case. Throws InvalidArgument with the choices.
std::size_t parse_choice(std::string_view what, std::string_view text,
                         std::span<const std::string_view> choices);

/// Throws InvalidArgument for a path with a NUL, at which the system would cut it short.
void check_path(std::string_view path);

}  // namespace gradwire
