#include "runtime/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <variant>

#include "common/rank_set.hpp"
#include "common/text.hpp"
#include "gradwire/error.hpp"

namespace gradwire {
namespace {

template <class T>
using Field = std::optional<T> Options::*;

constexpr std::array<std::string_view, 2> kSchedules = {"priority", "fifo"};
constexpr std::array<std::string_view, 2> kAlgorithms = {"auto", "mpi"};
// In the order of gpu::Route.
constexpr std::array<std::string_view, 3> kRoutes = {"auto", "nccl", "staged"};
constexpr std::array<std::string_view, 6> kLevels = {"trace",   "debug", "info",
                                                     "warning", "error", "off"};
// No and yes, by turns.
constexpr std::array<std::string_view, 8> kSwitches = {"0",   "1",  "false", "true",
                                                       "off", "on", "no",    "yes"};
constexpr std::size_t kMaxBytes = std::size_t{256} << 20;
constexpr double kMaxSeconds = 1e9;

struct Setting {
  std::string_view name;
  std::variant<Field<std::size_t>, Field<double>, Field<bool>, Field<std::string>> field;
  std::string_view by_default;
  /// Whether all ranks must have the same value.
  bool shared;
  std::size_t min_bytes = 0;
  std::span<const std::string_view> choices{};
};

const std::array<Setting, 12> kSettings = {{
    {"slice_bytes", &Options::slice_bytes, "auto", true, 64},
    {"fusion_bytes", &Options::fusion_bytes, "auto", true},
    {"window_bytes", &Options::window_bytes, "auto", true, 1},
    {"schedule", &Options::schedule, "priority", true, 0, kSchedules},
    {"algorithm", &Options::algorithm, "auto", true, 0, kAlgorithms},
    {"shared_memory", &Options::shared_memory, "true", true},
    {"gpu_route", &Options::gpu_route, "auto", true, 0, kRoutes},
    {"stall_warning_seconds", &Options::stall_warning_seconds, "60", false},
    {"timeout_seconds", &Options::timeout_seconds, "1800", false},
    {"peer_timeout_seconds", &Options::peer_timeout_seconds, "0", true},
    {"timeline", &Options::timeline, "", true},
    {"log_level", &Options::log_level, "warning", false, 0, kLevels},
}};

const Setting* find_setting(std::string_view name) {
  const auto* found = std::find_if(kSettings.begin(), kSettings.end(),
                                   [&](const Setting& setting) { return setting.name == name; });
  return found == kSettings.end() ? nullptr : found;
}

std::string variable_of(std::string_view name) { return "GRADWIRE_" + uppercase(name); }

void parse(const Setting& setting, std::string_view text, std::optional<std::size_t>& value) {
  if (lowercase(trim(text)) == "auto") return value.reset();
  const std::size_t bytes = parse_bytes(text);
  if (bytes < setting.min_bytes || bytes > kMaxBytes) {
    throw InvalidArgument(
        fmt::format("'{}' is not between {} bytes and 256 MiB", text, setting.min_bytes));
  }
  value = bytes;
}

void parse(const Setting& /*setting*/, std::string_view text, std::optional<double>& value) {
  const double seconds = parse_number(text).value_or(-1);
  if (!(seconds >= 0 && seconds <= kMaxSeconds)) {
    throw InvalidArgument(fmt::format("'{}' is not a number of seconds; 0 means never", text));
  }
  value = seconds;
}

void parse(const Setting& /*setting*/, std::string_view text, std::optional<bool>& value) {
  value = parse_choice("value", text, kSwitches) % 2 == 1;
}

void parse(const Setting& setting, std::string_view text, std::optional<std::string>& value) {
  if (setting.choices.data() == kLevels.data() && lowercase(trim(text)) == "warn") text = "warning";
  value = setting.choices.empty() ? text
                                  : setting.choices[parse_choice("value", text, setting.choices)];
}

void copy_to_texts(const Options& options, SettingTexts& texts) {
  for (const Setting& setting : kSettings) {
    std::visit(
        [&](auto field) {
          if (options.*field) texts[std::string(setting.name)] = fmt::to_string(*(options.*field));
        },
        setting.field);
  }
}

Options to_options(const SettingTexts& texts) {
  Options options;
  for (const auto& [name, text] : texts) options.set(name, text);
  return options;
}

}  // namespace

std::size_t parse_bytes(std::string_view text) {
  const std::string lower = lowercase(trim(text));
  const std::size_t unit_start = lower.find_last_of("0123456789.") + 1;
  std::string_view unit = trim(std::string_view(lower).substr(unit_start));
  double bytes = parse_number(std::string_view(lower).substr(0, unit_start)).value_or(-1);
  const std::size_t power =
      unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit[0]);
  if (power != std::string_view::npos) {
    bytes = std::floor(std::ldexp(bytes, 10 * static_cast<int>(power + 1)));
    unit.remove_prefix(unit.substr(1).starts_with('i') ? 2 : 1);
  }
  if (!(bytes >= 0 && bytes < 0x1p62) || bytes != std::floor(bytes) ||
      !(unit.empty() || unit == "b")) {
    throw InvalidArgument(fmt::format("'{}' is not a size, such as 4096, 256K or 4MiB", text));
  }
  return static_cast<std::size_t>(bytes);
}

void Options::set(std::string_view name, std::string_view value) {
  const Setting* setting = find_setting(name);
  if (setting == nullptr) {
    std::vector<std::string_view> names;
    names.reserve(kSettings.size());
    for (const Setting& known : kSettings) names.push_back(known.name);
    throw InvalidArgument(
        fmt::format("unknown setting '{}': use one of {}", name, fmt::join(names, ", ")));
  }
  try {
    std::visit([&](auto field) { parse(*setting, value, this->*field); }, setting->field);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("{} ({}): {}", variable_of(name), name, error.what()));
  }
}

SettingTexts read_settings(const Options& options, const std::vector<std::string>& environment,
                           std::vector<std::string>& warnings) {
  SettingTexts texts;
  for (const std::string& entry : environment) {
    const std::string variable = entry.substr(0, entry.find('='));
    const std::string value = entry.substr(std::min(variable.size() + 1, entry.size()));
    const std::string name = lowercase(variable.substr(variable.find('_') + 1));
    if (variable.starts_with("HOROVOD_")) {
      warnings.push_back(fmt::format(
          "{} is ignored: {}", variable,
          find_setting(name) != nullptr ? "set " + variable_of(name) : "see gradwire's settings"));
    } else if (variable.starts_with("GRADWIRE_") && find_setting(name) == nullptr) {
      warnings.push_back(variable + " is not a setting, and is ignored: check its spelling");
    } else if (variable.starts_with("GRADWIRE_") && !trim(value).empty()) {
      texts[name] = value;
    }
  }
  copy_to_texts(options, texts);
  // Going through Options once more checks every value, and spells it canonically.
  SettingTexts canonical;
  copy_to_texts(to_options(texts), canonical);
  return canonical;
}

SettingTexts reconcile_settings(const std::vector<SettingTexts>& by_rank, int rank) {
  const SettingTexts first = with_defaults(by_rank.front());
  for (const Setting& setting : kSettings) {
    const std::string name(setting.name);
    std::map<std::string, RankSet> values;
    for (std::size_t other = 0; other < by_rank.size() && setting.shared; ++other) {
      const SettingTexts& source = by_rank[other].contains(name) ? by_rank[other] : first;
      values[source.at(name)].insert(static_cast<int>(other));
    }
    if (values.size() <= 1) continue;
    std::string message = fmt::format(
        "{} ({}) must be the same on every rank, or set on rank 0 alone", variable_of(name), name);
    for (const auto& [value, ranks] : values) {
      message += fmt::format("; {}: '{}'", to_string(ranks), value);
    }
    throw InvalidArgument(message);
  }
  SettingTexts texts = by_rank[static_cast<std::size_t>(rank)];
  texts.insert(by_rank.front().begin(), by_rank.front().end());
  return texts;
}

SettingTexts with_defaults(SettingTexts texts) {
  for (const Setting& setting : kSettings) texts.emplace(setting.name, setting.by_default);
  return texts;
}

Settings to_settings(const SettingTexts& texts) {
  const Options options = to_options(with_defaults(texts));
  return {.pace = {options.slice_bytes, options.fusion_bytes, options.window_bytes},
          .policy = options.schedule == "fifo" ? Policy::kFifo : Policy::kPriority,
          .allreduce_by_library = options.algorithm == "mpi",
          .shared_memory = options.shared_memory.value(),
          .gpu_route =
              static_cast<gpu::Route>(parse_choice("value", options.gpu_route.value(), kRoutes)),
          .stall_warning = from_seconds(options.stall_warning_seconds.value()),
          .timeout = from_seconds(options.timeout_seconds.value()),
          .peer_timeout = from_seconds(options.peer_timeout_seconds.value()),
          .timeline = options.timeline.value(),
          .log_level = options.log_level.value()};
}

}  // namespace gradwire
