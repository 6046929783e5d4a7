// One list of each optimizer's and schedule's options drives reading, writing and checking them.
#include "runtime/store/model/optimizer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "common/text.hpp"
#include "gradwire/error.hpp"
#include "runtime/store/model/key.hpp"
#include "runtime/store/model/schedule.hpp"

namespace gradwire {
namespace {

using Json = nlohmann::json;

constexpr std::array<std::string_view, 5> kOptimizerNames{"sgd", "adagrad", "adam", "adamw",
                                                          "rowwise_adagrad"};
constexpr std::array<std::string_view, 7> kScheduleNames{
    "constant", "exponential", "natural_exp", "inverse_time", "polynomial", "piecewise", "cosine"};

std::string_view noun(const Optimizer&) { return "optimizer"; }
std::string_view noun(const Schedule&) { return "schedule"; }
std::span<const std::string_view> kind_names(const Optimizer&) { return kOptimizerNames; }
std::span<const std::string_view> kind_names(const Schedule&) { return kScheduleNames; }

template <class Settings>
std::string_view kind_name(const Settings& settings) {
  return kind_names(settings)[static_cast<std::size_t>(settings.kind)];
}

bool is_adagrad(const Optimizer& optimizer) {
  return optimizer.kind == OptimizerKind::kAdagrad || store::is_rowwise(optimizer);
}

bool has_decay_rate(ScheduleKind kind) {
  return kind == ScheduleKind::kExponential || kind == ScheduleKind::kNaturalExp ||
         kind == ScheduleKind::kInverseTime;
}

bool has_decay_steps(ScheduleKind kind) {
  return kind != ScheduleKind::kConstant && kind != ScheduleKind::kPiecewise;
}

/// Calls visit(name, member, whether the kind has it) for every option.
template <class Visit>
void for_each_option(const Schedule& schedule, Visit visit) {
  const ScheduleKind kind = schedule.kind;
  const bool polynomial = kind == ScheduleKind::kPolynomial;
  visit("decay_steps", &Schedule::decay_steps, has_decay_steps(kind));
  visit("decay_rate", &Schedule::decay_rate, has_decay_rate(kind));
  visit("staircase", &Schedule::staircase, has_decay_steps(kind));
  visit("end_lr", &Schedule::end_lr, polynomial || kind == ScheduleKind::kCosine);
  visit("power", &Schedule::power, polynomial);
  visit("cycle", &Schedule::cycle, polynomial);
  visit("boundaries", &Schedule::boundaries, kind == ScheduleKind::kPiecewise);
  visit("values", &Schedule::values, kind == ScheduleKind::kPiecewise);
  visit("warmup_steps", &Schedule::warmup_steps, true);
}

template <class Visit>
void for_each_option(const Optimizer& optimizer, Visit visit) {
  const bool sgd = optimizer.kind == OptimizerKind::kSgd;
  const bool adagrad = is_adagrad(optimizer);
  visit("lr", &Optimizer::lr, true);
  visit("weight_decay", &Optimizer::weight_decay, true);
  visit("maximize", &Optimizer::maximize, true);
  visit("momentum", &Optimizer::momentum, sgd);
  visit("dampening", &Optimizer::dampening, sgd);
  visit("nesterov", &Optimizer::nesterov, sgd);
  visit("lr_decay", &Optimizer::lr_decay, adagrad);
  visit("initial_accumulator_value", &Optimizer::initial_accumulator_value, adagrad);
  visit("eps", &Optimizer::eps, !sgd);
  visit("betas", &Optimizer::betas, !sgd && !adagrad);
  visit("amsgrad", &Optimizer::amsgrad, !sgd && !adagrad);
  visit("rescale_grad", &Optimizer::rescale_grad, true);
  visit("clip_value", &Optimizer::clip_value, true);
  visit("clip_norm", &Optimizer::clip_norm, true);
  visit("schedule", &Optimizer::schedule, true);
}

void require(bool holds, std::string_view complaint) {
  if (!holds) throw InvalidArgument(std::string(complaint));
}

template <class Settings>
[[noreturn]] void refuse_option(const Settings& settings, std::string_view option) {
  std::vector<std::string_view> known;
  for_each_option(settings, [&](std::string_view name, auto, bool applies) {
    if (applies) known.push_back(name);
  });
  throw InvalidArgument(fmt::format("the {} {} has no option '{}': it takes {}",
                                    kind_name(settings), noun(settings), option,
                                    fmt::join(known, ", ")));
}

void expect(bool holds, std::string_view name, std::string_view what, const Json& json) {
  if (holds) return;
  // Dumping recurses, so the text of a nested value is left out.
  throw InvalidArgument(fmt::format("{} must be {}, not {}", name, what,
                                    json.is_primitive() ? json.dump() : "this list or dict"));
}

void read(const Json& json, std::string_view name, bool& value) {
  expect(json.is_boolean(), name, "true or false", json);
  value = json.get<bool>();
}

void read(const Json& json, std::string_view name, double& value) {
  expect(json.is_number(), name, "a number", json);
  value = json.get<double>();
}

void read(const Json& json, std::string_view name, std::optional<double>& value) {
  read(json, name, value.emplace());
}

void read(const Json& json, std::string_view name, std::int64_t& value) {
  const double number = json.is_number() ? json.get<double>() : 0.5;
  expect(number == std::floor(number) && std::abs(number) <= 0x1p53, name, "a whole number", json);
  value = static_cast<std::int64_t>(number);
}

void read(const Json& json, std::string_view name, std::array<double, 2>& pair) {
  expect(json.is_array() && json.size() == 2, name, "a pair of numbers", json);
  for (std::size_t i = 0; i < 2; ++i) read(json[i], name, pair[i]);
}

template <class T>
void read(const Json& json, std::string_view name, std::vector<T>& values) {
  expect(json.is_array(), name, "a list", json);
  for (const Json& item : json) read(item, name, values.emplace_back());
}

template <class Settings>
void read(const Json& json, std::string_view name, Settings& settings) {
  expect(json.is_object(), name, "a dict such as {\"type\": ...}", json);
  if (const auto type = json.find("type"); type != json.end()) {
    expect(type->is_string(), "type", "a string", *type);
    settings.kind = static_cast<decltype(settings.kind)>(
        parse_choice(noun(settings), type->template get<std::string>(), kind_names(settings)));
  }
  for (auto item = json.begin(); item != json.end(); ++item) {
    bool known = item.key() == "type";
    for_each_option(settings, [&](std::string_view option, auto member, bool applies) {
      if (!applies || option != item.key()) return;
      known = true;
      if (!item->is_null()) read(*item, option, settings.*member);
    });
    if (!known) refuse_option(settings, item.key());
  }
}

template <class Settings>
Json write(const Settings& settings) {
  Json json{{"type", kind_name(settings)}};
  for_each_option(settings, [&](const char* name, auto member, bool applies) {
    if (!applies) return;
    const auto& value = settings.*member;
    using Value = std::decay_t<decltype(value)>;
    if constexpr (std::is_same_v<Value, Schedule>) {
      json[name] = write(value);
    } else if constexpr (std::is_same_v<Value, std::optional<double>>) {
      json[name] = value ? Json(*value) : Json();
    } else {
      json[name] = value;
    }
  });
  return json;
}

template <class Settings>
void refuse_foreign_options(const Settings& settings) {
  const Settings defaults;
  for_each_option(settings, [&](std::string_view name, auto member, bool applies) {
    if (!applies && settings.*member != defaults.*member) refuse_option(settings, name);
  });
}

void check(const Schedule& schedule) {
  refuse_foreign_options(schedule);
  require(schedule.warmup_steps >= 0, "warmup_steps must not be negative");
  require(!has_decay_steps(schedule.kind) || schedule.decay_steps > 0,
          "this schedule needs decay_steps, above 0");
  require(!has_decay_rate(schedule.kind) || schedule.decay_rate > 0,
          "this schedule needs decay_rate, above 0");
  store::require_non_negative("decay_rate", schedule.decay_rate);
  store::require_non_negative("end_lr", schedule.end_lr);
  store::require_non_negative("power", schedule.power);
  if (schedule.kind != ScheduleKind::kPiecewise) return;
  const auto& boundaries = schedule.boundaries;
  require(schedule.values.size() == boundaries.size() + 1,
          "a piecewise schedule needs one more entry in values than in boundaries");
  require(std::adjacent_find(boundaries.begin(), boundaries.end(), std::greater_equal()) ==
              boundaries.end(),
          "a piecewise schedule's boundaries must rise");
  for (const double value : schedule.values) store::require_non_negative("values", value);
  require(store::piecewise_base_rate(schedule) > 0, "a piecewise schedule needs a value above 0");
}

}  // namespace

Optimizer Optimizer::parse(std::string_view json) {
  const Json parsed = Json::parse(json, nullptr, false);
  require(!parsed.is_discarded(), "an optimizer's options must be valid JSON, with finite numbers");
  Optimizer optimizer;
  read(parsed, "an optimizer", optimizer);
  return store::resolve(optimizer);
}

std::string to_string(const Optimizer& optimizer) {
  return write(store::resolve(optimizer)).dump();
}

namespace store {

void require_non_negative(std::string_view name, double value) {
  if (std::isfinite(value) && value >= 0) return;
  throw InvalidArgument(fmt::format("{} must be finite and not negative, not {}", name, value));
}

Optimizer resolve(Optimizer optimizer) {
  refuse_foreign_options(optimizer);
  check(optimizer.schedule);
  const OptimizerKind kind = optimizer.kind;
  const bool adagrad = is_adagrad(optimizer);
  if (optimizer.schedule.kind == ScheduleKind::kPiecewise) {
    require_non_negative("lr", optimizer.lr.value_or(0));
    optimizer.lr = piecewise_base_rate(optimizer.schedule);
  }
  if (!optimizer.lr) optimizer.lr = adagrad ? 1e-2 : 1e-3;
  if (!optimizer.weight_decay) optimizer.weight_decay = kind == OptimizerKind::kAdamW ? 1e-2 : 0;
  if (!optimizer.eps && kind != OptimizerKind::kSgd) optimizer.eps = adagrad ? 1e-10 : 1e-8;

  for_each_option(optimizer, [&](std::string_view name, auto member, bool) {
    const auto& value = optimizer.*member;
    if constexpr (std::is_convertible_v<decltype(value), std::optional<double>>) {
      require_non_negative(name, std::optional<double>(value).value_or(0));
    }
  });
  for (const double beta : optimizer.betas) {
    require(beta >= 0 && beta < 1, "betas must be at least 0 and below 1");
  }
  require(!optimizer.nesterov || (optimizer.momentum > 0 && optimizer.dampening == 0),
          "nesterov needs a momentum above 0, and no dampening");
  require(!optimizer.clip_value || !optimizer.clip_norm, "give clip_value or clip_norm, not both");
  require(optimizer.clip_value != 0.0 && optimizer.clip_norm != 0.0,
          "clip_value and clip_norm must be above 0: leave them out for no clipping");
  return optimizer;
}

void require_updatable(const KeyDescription& key, const Optimizer& optimizer) {
  if (!is_floating(key.dtype)) {
    throw InvalidArgument(fmt::format("an optimizer cannot update {}, which is {}",
                                      to_string(key.key), describe(key)));
  }
  if (is_rowwise(optimizer) && !key.table) {
    throw InvalidArgument(
        fmt::format("rowwise_adagrad is for tables, and {} is a dense key: give the one or the "
                    "other an optimizer of its own, with set_optimizer's keys",
                    to_string(key.key)));
  }
}

std::vector<std::string_view> state_names(const KeyDescription& key, const Optimizer* optimizer) {
  if (optimizer == nullptr || !is_floating(key.dtype)) return {};
  if (is_rowwise(*optimizer) && !key.table) return {};
  if (is_adagrad(*optimizer)) return {"sum"};
  if (optimizer->kind == OptimizerKind::kSgd) {
    if (optimizer->momentum == 0) return {};
    return {"momentum_buffer"};
  }
  if (optimizer->amsgrad) return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  return {"exp_avg", "exp_avg_sq"};
}

}  // namespace store
}  // namespace gradwire
