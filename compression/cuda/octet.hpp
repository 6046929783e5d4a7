// A thread's eight elements on their way between memory and registers.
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

using Octet = std::array<float, kOctet>;

/// The most that one instruction moves.
struct alignas(16) Quad {
  std::array<std::uint32_t, 4> words;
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

/// Reads float32 or a half type. A null array, and the elements beyond the end, read as zero.
GRADWIRE_HOST_DEVICE Octet load_octet(const std::byte* array, DType dtype, Place place) {
  Octet values{};
  if (array == nullptr || place.count == 0) return values;
  const std::byte* const from = array + place.first * (dtype == DType::kFloat32 ? 4 : 2);
  if (place.count < kOctet || !is_aligned_for<Quad>(from)) {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
      if (i >= place.count) continue;
      values[i] = dtype == DType::kFloat32 ? load<float>(from, i)
                                           : widen(load<std::uint16_t>(from, i), dtype);
    }
  } else if (dtype == DType::kFloat32) {
    const Quad low = load<Quad>(from, 0);
    const Quad high = load<Quad>(from, 1);
    GRADWIRE_UNROLL for (unsigned i = 0; i < 4; ++i) {
      values[i] = std::bit_cast<float>(low.words[i]);
      values[i + 4] = std::bit_cast<float>(high.words[i]);
    }
  } else {
    const Quad pairs = load<Quad>(from, 0);
    GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
      values[i] = widen(pairs.words[i / 2] >> (i % 2 * 16), dtype);
    }
  }
  return values;
}

/// Rounds to `dtype`, and writes any NaN as the canonical one. A null array takes nothing.
GRADWIRE_HOST_DEVICE void store_octet(const Octet& values, std::byte* array, DType dtype,
                                      Place place) {
  if (array == nullptr || place.count == 0) return;
  std::byte* const to = array + place.first * (dtype == DType::kFloat32 ? 4 : 2);
  if (place.count < kOctet || !is_aligned_for<Quad>(to)) {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
      if (i >= place.count) continue;
      if (dtype == DType::kFloat32) {
        store(to, i, canonical_nan(values[i]));
      } else {
        store(to, i, static_cast<std::uint16_t>(narrow(values[i], dtype)));
      }
    }
  } else if (dtype == DType::kFloat32) {
    Quad low{};
    Quad high{};
    GRADWIRE_UNROLL for (unsigned i = 0; i < 4; ++i) {
      low.words[i] = std::bit_cast<std::uint32_t>(canonical_nan(values[i]));
      high.words[i] = std::bit_cast<std::uint32_t>(canonical_nan(values[i + 4]));
    }
    store(to, 0, low);
    store(to, 1, high);
  } else {
    Quad pairs{};
    GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
      pairs.words[i / 2] |= narrow(values[i], dtype) << (i % 2 * 16);
    }
    store(to, 0, pairs);
  }
}

/// Applies `finish`. Multiplying by the inverse of a power of two gives the division's bits.
GRADWIRE_HOST_DEVICE void finish_octet(Octet& sums, Finish finish) {
  if ((finish.divisor & (finish.divisor - 1)) != 0) {
    GRADWIRE_UNROLL for (float& sum : sums) sum = finished(sum, finish);
    return;
  }
  const float inverse = 1 / static_cast<float>(finish.divisor);
  GRADWIRE_UNROLL for (float& sum : sums) sum = finish.postscale * (sum * inverse);
}

/// The x of a thread's elements, and the residuals that went into them.
struct Corrected {
  GRADWIRE_HOST_DEVICE Corrected(const Gradient& run, Place place)
      : x(load_octet(run.data, run.dtype, place)),
        residual(load_octet(reinterpret_cast<const std::byte*>(run.residual.before),
                            DType::kFloat32, place)) {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
      x[i] = i < place.count ? corrected(residual[i], run.prescale, x[i]) : 0;
    }
  }

  GRADWIRE_HOST_DEVICE void keep_unsent(const Gradient& run, Place place, const Octet& sent) {
    GRADWIRE_UNROLL for (unsigned i = 0; i < kOctet; ++i) {
      residual[i] = next_residual(residual[i], x[i], sent[i]);
    }
    store_octet(residual, reinterpret_cast<std::byte*>(run.residual.after), DType::kFloat32, place);
  }

  Octet x;
  Octet residual;
};

}  // namespace gradwire::gpu
