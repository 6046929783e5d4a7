#include "bench/harness/flags.hpp"

#include <fmt/core.h>

#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <boost/program_options/variables_map.hpp>
#include <climits>
#include <cmath>
#include <sstream>

#include "common/text.hpp"
#include "gradwire/error.hpp"
#include "gradwire/options.hpp"

namespace gradwire::bench {
namespace {

namespace po = boost::program_options;

constexpr unsigned kHelpColumns = 100;

/// "--iters (-n)" for "iters,n".
std::string spelling(std::string_view names) {
  const std::size_t comma = names.find(',');
  if (comma == std::string_view::npos) return fmt::format("--{}", names);
  return fmt::format("--{} (-{})", names.substr(0, comma), names.substr(comma + 1));
}

}  // namespace

Flags::Flags() : description_(std::make_unique<po::options_description>("Options", kHelpColumns)) {}

Flags::~Flags() = default;

void Flags::toggle(const char* names, const char* help, bool& value) {
  description_->add_options()(names, po::bool_switch(&value), help);
}

void Flags::text(const char* names, const char* help, std::string& value) {
  custom(names, help, value, [&value](const std::string& text) { value = text; });
}

void Flags::bytes(const char* names, const char* help, std::size_t& value) {
  custom(names, help, value > 0 ? std::to_string(value) : "", [&value](const std::string& text) {
    value = parse_bytes(text);
    if (value == 0) throw InvalidArgument("a size must be at least 1 byte");
  });
}

void Flags::integer(const char* names, const char* help, int& value, int minimum) {
  custom(names, help, std::to_string(value), [&value, minimum](const std::string& text) {
    const auto number = parse_number(text);
    if (!number || *number != std::floor(*number) || *number < minimum || *number > INT_MAX) {
      throw InvalidArgument(
          fmt::format("'{}' is not a whole number from {} to {}", text, minimum, INT_MAX));
    }
    value = static_cast<int>(*number);
  });
}

void Flags::number(const char* names, const char* help, double& value) {
  custom(names, help, fmt::format("{}", value), [&value](const std::string& text) {
    const auto number = parse_number(text);
    if (!number || !std::isfinite(*number) || *number < 0) {
      throw InvalidArgument(fmt::format("'{}' is not a finite number of 0 or more", text));
    }
    value = *number;
  });
}

void Flags::compression(Compression& value) {
  custom("compression", "fp16, bf16, 2bit[:T], threshold[:T] or topk[:R]", to_string(value),
         [&value](const std::string& text) { value = Compression::parse(text); });
}

void Flags::custom(const char* names, const char* help, const std::string& shown_default,
                   std::function<void(const std::string&)> read) {
  auto notify = [flag = spelling(names), read = std::move(read)](const std::string& text) {
    try {
      read(text);
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(fmt::format("{}: {}", flag, error.what()));
    }
  };
  const std::string value_name =
      shown_default.empty() ? "X" : fmt::format("X (={})", shown_default);
  description_->add_options()(
      names, po::value<std::string>()->value_name(value_name)->notifier(std::move(notify)), help);
}

void Flags::parse(const std::vector<std::string>& arguments) const {
  // An abbreviation that works today would break when a flag is added.
  constexpr int kStyle =
      po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
  try {
    const auto parsed =
        po::command_line_parser(arguments).options(*description_).style(kStyle).run();
    const auto strays = po::collect_unrecognized(parsed.options, po::include_positional);
    if (!strays.empty()) throw InvalidArgument(fmt::format("'{}' belongs to no flag", strays[0]));
    po::variables_map values;
    po::store(parsed, values);
    po::notify(values);
  } catch (const po::error& error) {
    throw InvalidArgument(error.what());
  }
}

std::string Flags::help() const {
  std::ostringstream text;
  text << *description_;
  return text.str();
}

}  // namespace gradwire::bench
