#include "runtime/store/model/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace gradwire::store {
namespace {

double progress(const Schedule& schedule, std::int64_t rounds) {
  const auto s = static_cast<double>(rounds);
  auto steps = static_cast<double>(schedule.decay_steps);
  if (schedule.cycle) steps *= std::max(1.0, std::ceil(s / steps));
  return schedule.staircase ? std::floor(s / steps) : s / steps;
}

double decayed_rate(const Schedule& schedule, double lr, std::int64_t rounds) {
  if (schedule.kind == ScheduleKind::kConstant) return lr;
  if (schedule.kind == ScheduleKind::kPiecewise) {
    const auto& boundaries = schedule.boundaries;
    const auto above = std::upper_bound(boundaries.begin(), boundaries.end(), rounds);
    return schedule.values[above - boundaries.begin()] * (lr / piecewise_base_rate(schedule));
  }
  const double p = progress(schedule, rounds);
  const double span = lr - schedule.end_lr;
  switch (schedule.kind) {
    case ScheduleKind::kExponential:
      return lr * std::pow(schedule.decay_rate, p);
    case ScheduleKind::kNaturalExp:
      return lr * std::exp(-schedule.decay_rate * p);
    case ScheduleKind::kInverseTime:
      return lr / (1 + schedule.decay_rate * p);
    case ScheduleKind::kPolynomial:
      return span * std::pow(1 - std::min(p, 1.0), schedule.power) + schedule.end_lr;
    default:
      return span * (1 + std::cos(std::numbers::pi * std::min(p, 1.0))) / 2 + schedule.end_lr;
  }
}

}  // namespace

double scheduled_rate(const Schedule& schedule, double lr, std::int64_t rounds) {
  // Whoever sets the rate to 0 wants the weights to stop, not to drift on towards end_lr.
  if (lr == 0) return 0;
  const std::int64_t warmup = schedule.warmup_steps;
  if (rounds >= warmup) return decayed_rate(schedule, lr, rounds - warmup);
  return decayed_rate(schedule, lr, 0) * static_cast<double>(rounds + 1) /
         static_cast<double>(warmup);
}

double piecewise_base_rate(const Schedule& schedule) {
  const auto first = std::find_if(schedule.values.begin(), schedule.values.end(),
                                  [](double value) { return value != 0; });
  return first == schedule.values.end() ? 0 : *first;
}

}  // namespace gradwire::store
