// What a KVStore's servers do with a round's gradient: the update rule and its learning rate.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradwire {

enum class ScheduleKind : std::uint8_t {
  kConstant,
  kExponential,  ///< lr * decay_rate^p
  kNaturalExp,   ///< lr * e^(-decay_rate * p)
  kInverseTime,  ///< lr / (1 + decay_rate * p)
  kPolynomial,   ///< (lr - end_lr) * (1 - min(p, 1))^power + end_lr
  kPiecewise,    ///< the first of `values` whose boundary is above s, else the last
  kCosine,       ///< (lr - end_lr) * (1 + cos(pi * min(p, 1))) / 2 + end_lr
};

/// s counts a key's completed rounds after the warm-up, and p = s / decay_steps.
struct Schedule {
  ScheduleKind kind = ScheduleKind::kConstant;
  std::int64_t decay_steps = 0;
  double decay_rate = 0;
  /// Rounds p down.
  bool staircase = false;
  double end_lr = 0;
  double power = 1;
  /// For kPolynomial: decay_steps grows to its first multiple that reaches s.
  bool cycle = false;
  std::vector<std::int64_t> boundaries{};
  /// One more than `boundaries`.
  std::vector<double> values{};
  /// Round k of these, from 1, takes k / warmup_steps of the schedule's first rate.
  std::int64_t warmup_steps = 0;

  bool operator==(const Schedule&) const = default;
};

enum class OptimizerKind : std::uint8_t {
  kSgd,
  kAdagrad,
  kAdam,
  kAdamW,
  /// For tables: Adagrad with one number a row, which grows by the mean of the row's squares.
  kRowwiseAdagrad,
};

/// The formulas, names and defaults are torch.optim's; an unset field takes its kind's default.
struct Optimizer {
  OptimizerKind kind = OptimizerKind::kSgd;
  std::optional<double> lr{};
  std::optional<double> weight_decay{};
  bool maximize = false;

  /// For kSgd.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  /// For both Adagrads.
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  /// For all but kSgd.
  std::optional<double> eps{};
  /// For kAdam and kAdamW.
  std::array<double, 2> betas{0.9, 0.999};
  bool amsgrad = false;

  /// The summed gradient is multiplied by this, then clipped, before weight decay.
  double rescale_grad = 1;
  std::optional<double> clip_value{};
  /// Bounds the L2 norm over those keys of one push call that have a clip_norm. For a synchronous
  /// store only.
  std::optional<double> clip_norm{};
  Schedule schedule{};

  /// Reads a JSON object such as {"type": "sgd", "lr": 0.1, "schedule": {"type": "cosine",
  /// "decay_steps": 100}}. Throws InvalidArgument for an option that the type does not have.
  static Optimizer parse(std::string_view json);

  bool operator==(const Optimizer&) const = default;
};

/// The JSON that Optimizer::parse reads back, with every default filled in.
std::string to_string(const Optimizer& optimizer);

/// One key's factors on the optimizer's rate and weight decay.
struct Multipliers {
  double lr = 1;
  double weight_decay = 1;
};

}  // namespace gradwire
