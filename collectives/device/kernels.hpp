// Every kernel that can be launched.
#pragma once

#include <variant>

#include "collectives/device/move_kernels.hpp"
#include "collectives/device/norm_kernels.hpp"
#include "compression/cuda/dense_kernels.hpp"
#include "compression/cuda/integer_kernels.hpp"
#include "compression/cuda/sparse_kernels.hpp"

namespace gradwire::gpu {

template <class... Kernels>
using AnyBatch = std::variant<Batch<Kernels>...>;

struct Launch {
  AnyBatch<Convert, Restride, CopyBlock, EncodeTwoBit, SumPlanes, EncodeHalves, SumHalves,
           StartSelection, CountFirstDigits, CountDigits, ChooseDigit, Pick, PlaceEntries,
           WriteEntries, SumSparse, SumSquares, AddPartials, AddToSketch, Interpolate,
           EncodeIntegers, SumIntegers, RoundSum>
      batch;
};

}  // namespace gradwire::gpu
