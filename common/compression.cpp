// Reads, checks and spells the choice of a codec.
#include "gradwire/compression.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>

#include "common/text.hpp"
#include "gradwire/error.hpp"

namespace gradwire {
namespace {

struct Spelling {
  std::string_view name;
  /// Zero for a codec that takes no parameter.
  double default_parameter;
};

/// In the order of CodecKind.
constexpr std::array<Spelling, 9> kSpellings = {{{"none", 0},
                                                 {"fp16", 0},
                                                 {"bf16", 0},
                                                 {"2bit", 0.5},
                                                 {"threshold", 0.05},
                                                 {"topk", 0.01},
                                                 {"int8", 0},
                                                 {"int4", 0},
                                                 {"int2", 0}}};

[[noreturn]] void refuse(std::string_view spec, std::string_view reason) {
  throw InvalidArgument(fmt::format(
      "compression \"{}\": {}. Supported: none, fp16, bf16, int8, int4, int2, 2bit[:T] and "
      "threshold[:T] with T > 0, and topk[:R] with 0 < R <= 1; all from int8 on may end in "
      "\",error_feedback=false\". PyTorch's optimizers also take auto",
      spec, reason));
}

const Spelling& spelling_of(CodecKind kind) {
  const auto index = static_cast<std::size_t>(kind);
  if (index >= kSpellings.size()) refuse(std::to_string(index), "unknown codec");
  return kSpellings[index];
}

/// What is wrong with the parameter, or nothing.
std::string_view parameter_fault(const Compression& compression) {
  const double value = compression.parameter;
  if (spelling_of(compression.kind).default_parameter == 0) {
    return value == 0 ? "" : "this codec takes no parameter";
  }
  if (compression.kind == CodecKind::kTopK) {
    return value > 0 && value <= 1 ? "" : "the ratio must be above 0 and at most 1";
  }
  if (!(value > 0)) return "the threshold must be above 0";
  using Limits = std::numeric_limits<float>;
  const bool fits = value >= Limits::min() && value <= Limits::max();
  return fits ? "" : "the threshold must be in float32's range";
}

bool parse_error_feedback(std::string_view option, std::string_view spec) {
  const std::size_t equals = option.find('=');
  if (equals == std::string_view::npos || trim(option.substr(0, equals)) != "error_feedback") {
    refuse(spec, "unknown option");
  }
  const std::string_view value = trim(option.substr(equals + 1));
  if (value != "true" && value != "false") refuse(spec, "error_feedback must be true or false");
  return value == "true";
}

}  // namespace

Compression Compression::parse(std::string_view spec) {
  const std::string text = lowercase(spec);
  const std::size_t comma = text.find(',');
  const std::string_view codec = std::string_view(text).substr(0, comma);
  const std::size_t colon = codec.find(':');

  const auto* spelling =
      std::ranges::find(kSpellings, trim(codec.substr(0, colon)), &Spelling::name);
  if (spelling == kSpellings.end()) refuse(spec, "unknown codec");
  Compression compression{static_cast<CodecKind>(spelling - kSpellings.begin()),
                          spelling->default_parameter};
  if (spelling->default_parameter == 0 && colon != std::string::npos) {
    refuse(spec, "this codec takes no parameter");
  }
  if (!compression.keeps_residual() && comma != std::string::npos) {
    refuse(spec, "this codec takes no option");
  }
  if (colon != std::string::npos) {
    const std::optional<double> number = parse_number(trim(codec.substr(colon + 1)));
    if (!number) refuse(spec, "the parameter is not a number");
    compression.parameter = *number;
  }
  if (comma != std::string::npos) {
    compression.error_feedback = parse_error_feedback(text.substr(comma + 1), spec);
  }
  const std::string_view fault = parameter_fault(compression);
  if (!fault.empty()) refuse(spec, fault);
  return compression;
}

void validate(const Compression& compression) {
  const std::string_view fault = parameter_fault(compression);
  if (!fault.empty()) refuse(to_string(compression), fault);
}

std::string to_string(const Compression& compression) {
  const Spelling& spelling = spelling_of(compression.kind);
  std::string text(spelling.name);
  if (spelling.default_parameter != 0) text += fmt::format(":{}", compression.parameter);
  const bool has_option = Compression{compression.kind}.keeps_residual();
  return has_option && !compression.error_feedback ? text + ",error_feedback=false" : text;
}

}  // namespace gradwire
