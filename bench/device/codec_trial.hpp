// What a codec costs on a GPU, beside a device-to-device copy.
#pragma once

#include "bench/device/gpu.hpp"
#include "bench/harness/contest.hpp"
#include "bench/harness/report.hpp"

namespace gradwire::bench {

struct GpuCodecCase {
  Compression compression;
  /// On the host.
  TensorView gradient;
  Rules rules;
  bool check = true;
};

/// Adds a row to the report, and returns the number of wrong values.
std::size_t measure_on_gpu(const Job& job, const Gpu& gpu, const GpuCodecCase& given,
                           Report& report);

}  // namespace gradwire::bench
