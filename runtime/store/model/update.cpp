#include "runtime/store/model/update.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "common/memory.hpp"
#include "common/simd.hpp"
#include "runtime/store/model/optimizer.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/store/model/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::store::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// A step's scalars, worked out in double precision as PyTorch does, and rounded once.
template <class T>
struct Constants {
  Constants(const Optimizer& optimizer, const UpdateStep& step)
      : scale(optimizer.rescale_grad * step.clip_factor * (optimizer.maximize ? -1 : 1)),
        limit(optimizer.clip_value.value_or(std::numeric_limits<double>::infinity())),
        decay(step.weight_decay),
        rate(step.rate),
        eps(optimizer.eps.value_or(0)),
        nesterov(optimizer.nesterov) {
    const auto number = static_cast<double>(step.number);
    if (optimizer.kind == OptimizerKind::kSgd) {
      // The buffer starts as the first gradient, undampened.
      keep = {T(optimizer.momentum)};
      take = {T(step.number == 1 ? 1 : 1 - optimizer.dampening)};
    } else if (optimizer.kind == OptimizerKind::kAdagrad || is_rowwise(optimizer)) {
      rate = step.rate / (1 + (number - 1) * optimizer.lr_decay);
    } else {
      const auto [beta1, beta2] = optimizer.betas;
      keep = {T(beta1), T(beta2)};
      take = {T(1 - beta1), T(1 - beta2)};
      rate = step.rate / (1 - std::pow(beta1, number));
      unbias = 1 / std::sqrt(1 - std::pow(beta2, number));
    }
    if (optimizer.kind == OptimizerKind::kAdamW) {
      shrink = 1 - step.rate * step.weight_decay;
      decay = 0;
    }
  }

  T scale, limit, decay, rate, eps;
  bool nesterov;
  /// A moving average becomes keep * itself + take * the new term.
  std::array<T, 2> keep{}, take{};
  T unbias = 1;
  T shrink = 1;
};

enum class Rule { kSgd, kAdagrad, kAdam };

template <class T>
struct Pointers {
  T* values;
  std::array<T*, kMaxStateArrays> state;
};

/// Updates the state at `index`, and returns what the rate multiplies.
template <Rule kRule, class D, class T>
HWY_INLINE hn::Vec<D> direction(D d, const Constants<T>& c, const Pointers<T>& p, std::size_t index,
                                hn::Vec<D> g) {
  if constexpr (kRule == Rule::kAdagrad) {
    const auto sum = hn::Add(hn::LoadU(d, p.state[0] + index), hn::Mul(g, g));
    hn::StoreU(sum, d, p.state[0] + index);
    return hn::Div(g, hn::Add(hn::Sqrt(sum), hn::Set(d, c.eps)));
  }
  if (p.state[0] == nullptr) return g;
  const auto mean = hn::Add(hn::Mul(hn::Set(d, c.keep[0]), hn::LoadU(d, p.state[0] + index)),
                            hn::Mul(hn::Set(d, c.take[0]), g));
  hn::StoreU(mean, d, p.state[0] + index);
  if constexpr (kRule == Rule::kSgd) {
    return c.nesterov ? hn::Add(g, hn::Mul(hn::Set(d, c.keep[0]), mean)) : mean;
  }
  auto square = hn::Add(hn::Mul(hn::Set(d, c.keep[1]), hn::LoadU(d, p.state[1] + index)),
                        hn::Mul(hn::Mul(hn::Set(d, c.take[1]), g), g));
  hn::StoreU(square, d, p.state[1] + index);
  if (p.state[2] != nullptr) {
    const auto largest = hn::LoadU(d, p.state[2] + index);
    square = hn::IfThenElse(hn::Gt(largest, square), largest, square);
    hn::StoreU(square, d, p.state[2] + index);
  }
  return hn::Div(mean, hn::Add(hn::Mul(hn::Sqrt(square), hn::Set(d, c.unbias)), hn::Set(d, c.eps)));
}

/// What the rule sees: rescaled, clipped and with weight decay.
template <class D, class T>
HWY_INLINE hn::Vec<D> prepared(D d, const Constants<T>& c, const T* gradient, hn::Vec<D> value) {
  const auto limit = hn::Set(d, c.limit);
  auto g = hn::Mul(hn::LoadU(d, gradient), hn::Set(d, c.scale));
  // Min and Max would hide a NaN.
  g = hn::IfThenElse(hn::Gt(hn::Abs(g), limit), hn::CopySign(limit, g), g);
  return c.decay == 0 ? g : hn::Add(g, hn::Mul(hn::Set(d, c.decay), value));
}

/// Updates whole vectors of `run` from `done` on, and returns how far it got.
template <Rule kRule, class D, class T>
HWY_INLINE std::size_t update_vectors(D d, const Constants<T>& c, const Pointers<T>& p, Run run,
                                      std::size_t done) {
  const auto* gradient = reinterpret_cast<const T*>(run.gradient);
  for (; done + hn::Lanes(d) <= run.count; done += hn::Lanes(d)) {
    const std::size_t index = run.offset + done;
    const auto value = hn::LoadU(d, p.values + index);
    const auto g = prepared(d, c, gradient + done, value);
    const auto change = hn::Mul(hn::Set(d, c.rate), direction<kRule>(d, c, p, index, g));
    hn::StoreU(hn::Sub(hn::Mul(value, hn::Set(d, c.shrink)), change), d, p.values + index);
  }
  return done;
}

constexpr std::size_t kRunsAhead = 4;

/// The rows of a large table are far apart, and each costs a cache miss in every array.
template <class T>
HWY_INLINE void prefetch(const Pointers<T>& p, const Run& run) {
  constexpr std::size_t kLine = kCacheLineBytes / sizeof(T);
  const std::size_t end = run.offset + std::min(run.count, 8 * kLine);
  for (std::size_t index = run.offset; index < end; index += kLine) {
    __builtin_prefetch(p.values + index);
    for (const T* array : p.state) {
      if (array != nullptr) __builtin_prefetch(array + index);
    }
  }
}

/// It takes its arguments by value, so that no store can change them and they stay in registers.
template <Rule kRule, class T>
void update_runs(const Constants<T> c, const Pointers<T> p, std::span<const Run> runs) {
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (i + kRunsAhead < runs.size()) prefetch(p, runs[i + kRunsAhead]);
    const std::size_t done = update_vectors<kRule>(hn::ScalableTag<T>(), c, p, runs[i], 0);
    update_vectors<kRule>(hn::CappedTag<T, 1>(), c, p, runs[i], done);
  }
}

/// Calls visit(tag, first element) over `count` elements: in vectors of eight at most, then singly.
template <class T, class Visit>
HWY_INLINE void for_each_vector(std::size_t count, Visit visit) {
  const hn::CappedTag<T, 8> d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) visit(d, i);
  for (; i < count; ++i) visit(hn::CappedTag<T, 1>(), i);
}

template <class T>
HWY_INLINE void update_row(const Constants<T>& c, T* values, T& sum, const T* gradient,
                           std::size_t width) {
  // Element i goes into partial sum i % 8 at every vector length, so the bits are the same.
  std::array<T, 8> partial{};
  for_each_vector<T>(width, [&](auto d, std::size_t i) HWY_ATTR {
    const auto g = prepared(d, c, gradient + i, hn::LoadU(d, values + i));
    T* const own = partial.data() + i % partial.size();
    hn::StoreU(hn::Add(hn::LoadU(d, own), hn::Mul(g, g)), d, own);
  });
  sum += std::accumulate(partial.begin(), partial.end(), T{0}) / static_cast<T>(width);
  const T factor = c.rate / (std::sqrt(sum) + c.eps);
  for_each_vector<T>(width, [&](auto d, std::size_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, values + i);
    const auto change = hn::Mul(hn::Set(d, factor), prepared(d, c, gradient + i, value));
    hn::StoreU(hn::Sub(value, change), d, values + i);
  });
}

template <class T>
void update_rows(const Constants<T> c, T* values, T* sums, std::size_t width,
                 std::span<const Run> runs) {
  for (std::size_t i = 0; i < runs.size() && width > 0; ++i) {
    if (i + kRunsAhead < runs.size()) {
      prefetch(Pointers<T>{values, {}}, runs[i + kRunsAhead]);
      __builtin_prefetch(sums + runs[i + kRunsAhead].offset / width);
    }
    const auto* gradient = reinterpret_cast<const T*>(runs[i].gradient);
    for (std::size_t done = 0; done < runs[i].count; done += width) {
      const std::size_t offset = runs[i].offset + done;
      update_row(c, values + offset, sums[offset / width], gradient + done, width);
    }
  }
}

template <class T>
void update_as(const Optimizer& optimizer, const UpdateStep& step, const UpdateArrays& arrays,
               std::span<const Run> runs) {
  const Constants<T> c(optimizer, step);
  Pointers<T> p{reinterpret_cast<T*>(arrays.values), {}};
  for (std::size_t i = 0; i < kMaxStateArrays; ++i) {
    p.state[i] = reinterpret_cast<T*>(arrays.state[i]);
  }
  if (is_rowwise(optimizer)) return update_rows(c, p.values, p.state[0], arrays.row_width, runs);
  if (optimizer.kind == OptimizerKind::kSgd) return update_runs<Rule::kSgd>(c, p, runs);
  if (optimizer.kind == OptimizerKind::kAdagrad) return update_runs<Rule::kAdagrad>(c, p, runs);
  update_runs<Rule::kAdam>(c, p, runs);
}

void update_kernel(const Optimizer& optimizer, const UpdateStep& step, const UpdateArrays& arrays,
                   std::span<const Run> runs) {
  if (arrays.dtype == DType::kFloat32) return update_as<float>(optimizer, step, arrays, runs);
  update_as<double>(optimizer, step, arrays, runs);
}

}  // namespace
}  // namespace gradwire::store::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire::store {
namespace {

/// A fixed number of partial sums lets the compiler vectorise without reordering anything.
template <class T>
double sum_squares_as(std::span<const Run> runs) {
  std::array<double, 8> partial{};
  for (const Run& run : runs) {
    const auto* gradient = reinterpret_cast<const T*>(run.gradient);
    const auto square = [&](std::size_t i) { return double{gradient[i]} * gradient[i]; };
    std::size_t i = 0;
    for (; i + partial.size() <= run.count; i += partial.size()) {
      for (std::size_t lane = 0; lane < partial.size(); ++lane) partial[lane] += square(i + lane);
    }
    for (; i < run.count; ++i) partial[0] += square(i);
  }
  double sum = 0;
  for (const double term : partial) sum += term;
  return sum;
}

}  // namespace

HWY_EXPORT(update_kernel);

void apply_update(const Optimizer& optimizer, const UpdateStep& step, const UpdateArrays& arrays,
                  std::span<const Run> runs) {
  HWY_DYNAMIC_DISPATCH(update_kernel)(optimizer, step, arrays, runs);
}

double sum_of_squares(DType dtype, std::span<const Run> runs) {
  return dtype == DType::kFloat32 ? sum_squares_as<float>(runs) : sum_squares_as<double>(runs);
}

}  // namespace gradwire::store
#endif
