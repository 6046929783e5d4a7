// A thread's elements on their way between memory and registers.
#pragma once

#include <bit>
#include <cstdlib>
#include <cstring>

#include "compression/cuda/grid.hpp"
#include "compression/format/block.hpp"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace gradwire::gpu {

using Values = std::array<float, kPerThread>;

struct alignas(16) FloatQuad {
  std::array<float, kQuad> values;
};
struct alignas(8) HalfQuad {
  std::array<std::uint32_t, kQuad / 2> pairs;
};

template <class T>
GRADWIRE_HOST_DEVICE bool is_aligned_for(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address) % sizeof(T) == 0;
}

// A GPU faults on a misaligned access, so the host's forms do too.

template <class T>
GRADWIRE_HOST_DEVICE T load(const std::byte* array, std::size_t index) {
#ifdef __CUDA_ARCH__
  return reinterpret_cast<const T*>(array)[index];
#else
  if (!is_aligned_for<T>(array)) std::abort();
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
#endif
}

template <class T>
GRADWIRE_HOST_DEVICE void store(std::byte* array, std::size_t index, T value) {
#ifdef __CUDA_ARCH__
  reinterpret_cast<T*>(array)[index] = value;
#else
  if (!is_aligned_for<T>(array)) std::abort();
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
#endif
}

/// The bits of `value` as a half type. The hardware rounds as common/half.hpp does.
GRADWIRE_HOST_DEVICE std::uint32_t narrow(float value, DType half_type) {
  if (half_type == DType::kBFloat16) return float_to_bfloat16(value);
#ifdef __CUDA_ARCH__
  return is_nan(value) ? kFloat16NanBits : __half_as_ushort(__float2half_rn(value));
#else
  return float_to_float16(value);
#endif
}

GRADWIRE_HOST_DEVICE float widen(std::uint32_t bits, DType half_type) {
  const auto half = static_cast<std::uint16_t>(bits);
  if (half_type == DType::kBFloat16) return bfloat16_to_float(half);
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(half));
#else
  return float16_to_float(half);
#endif
}

GRADWIRE_HOST_DEVICE Values load_halves(const std::byte* from, DType half_type) {
  std::array<HalfQuad, kRows> quads{};
  GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
    quads[row] = load<HalfQuad>(from, std::size_t{row} * kThreads);
  }
  Values values{};
  GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
    values[i] = widen(quads[i / kQuad].pairs[i % kQuad / 2] >> (i % 2 * 16), half_type);
  }
  return values;
}

/// Reads float32 or a half type. A null array, and the elements beyond the end, read as zero.
/// Whole quads are read with no branch between them, which lets the reads overlap.
GRADWIRE_HOST_DEVICE Values load_values(const std::byte* array, DType dtype, Place place) {
  Values values{};
  if (array == nullptr || place.reach == 0) return values;
  const bool is_float = dtype == DType::kFloat32;
  const std::byte* const from = array + place.first * (is_float ? 4 : 2);
  if (place.is_whole() && is_float && is_aligned_for<FloatQuad>(from)) {
    GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
      const auto quad = load<FloatQuad>(from, std::size_t{row} * kThreads);
      GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) values[row * kQuad + i] = quad.values[i];
    }
  } else if (place.is_whole() && !is_float && is_aligned_for<HalfQuad>(from)) {
    values = dtype == DType::kBFloat16 ? load_halves(from, DType::kBFloat16)
                                       : load_halves(from, DType::kFloat16);
  } else {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      if (!place.has(i)) continue;
      values[i] = is_float ? load<float>(from, Place::offset(i))
                           : widen(load<std::uint16_t>(from, Place::offset(i)), dtype);
    }
  }
  return values;
}

GRADWIRE_HOST_DEVICE void store_halves(const Values& values, std::byte* to, DType half_type) {
  GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
    HalfQuad quad{};
    GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) {
      quad.pairs[i / 2] |= narrow(values[row * kQuad + i], half_type) << (i % 2 * 16);
    }
    store(to, std::size_t{row} * kThreads, quad);
  }
}

/// Rounds to `dtype`, and writes any NaN as the canonical one. A null array takes nothing.
GRADWIRE_HOST_DEVICE void store_values(const Values& values, std::byte* array, DType dtype,
                                       Place place) {
  if (array == nullptr || place.reach == 0) return;
  const bool is_float = dtype == DType::kFloat32;
  std::byte* const to = array + place.first * (is_float ? 4 : 2);
  if (place.is_whole() && is_float && is_aligned_for<FloatQuad>(to)) {
    GRADWIRE_UNROLL for (unsigned row = 0; row < kRows; ++row) {
      FloatQuad quad{};
      GRADWIRE_UNROLL for (unsigned i = 0; i < kQuad; ++i) {
        quad.values[i] = canonical_nan(values[row * kQuad + i]);
      }
      store(to, std::size_t{row} * kThreads, quad);
    }
  } else if (place.is_whole() && !is_float && is_aligned_for<HalfQuad>(to)) {
    if (dtype == DType::kBFloat16) return store_halves(values, to, DType::kBFloat16);
    store_halves(values, to, DType::kFloat16);
  } else {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      if (!place.has(i)) continue;
      if (is_float) {
        store(to, Place::offset(i), canonical_nan(values[i]));
      } else {
        store(to, Place::offset(i), static_cast<std::uint16_t>(narrow(values[i], dtype)));
      }
    }
  }
}

/// Applies `finish`. Multiplying by the inverse of a power of two gives the division's bits.
GRADWIRE_HOST_DEVICE void finish_values(Values& sums, Finish finish) {
  if (finish.divisor == 1 && finish.postscale == 1) return;
  if ((finish.divisor & (finish.divisor - 1)) != 0) {
    GRADWIRE_UNROLL for (float& sum : sums) sum = finished(sum, finish);
    return;
  }
  const float inverse = 1 / static_cast<float>(finish.divisor);
  GRADWIRE_UNROLL for (float& sum : sums) sum = finish.postscale * (sum * inverse);
}

/// The x of a thread's elements, and the residuals that went into them. Beyond the end both are 0.
struct Corrected {
  GRADWIRE_HOST_DEVICE Corrected(const Gradient& run, Place place)
      : residual(load_values(reinterpret_cast<const std::byte*>(run.residual.before),
                             DType::kFloat32, place)),
        x(load_values(run.data, run.dtype, place)) {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      x[i] = place.has(i) ? corrected(residual[i], run.prescale, x[i]) : 0;
    }
  }

  /// Notes that `sent` goes out for the i-th element.
  GRADWIRE_HOST_DEVICE void send(unsigned i, float sent) {
    residual[i] = next_residual(residual[i], x[i], sent);
  }
  GRADWIRE_HOST_DEVICE void keep_unsent(const Gradient& run, Place place) const {
    store_values(residual, reinterpret_cast<std::byte*>(run.residual.after), DType::kFloat32,
                 place);
  }

  Values residual;
  Values x;
};

}  // namespace gradwire::gpu
