// Shows the stages of an operation to NVIDIA's profilers, as NVTX ranges. It does nothing unless
// the build has CUDA and one of them is attached.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "collectives/device/cuda.hpp"

namespace gradwire {

class ProfilerRange {
 public:
  ProfilerRange() = default;
  ~ProfilerRange() { end(); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

  /// Ends the last stage, and begins this one.
  void enter(std::string_view stage, std::string_view name) {
    if (!gpu::profiler_attached()) return;
    end();
    const bool printable = !name.empty() && name.find('\0') == std::string_view::npos;
    range_ = gpu::begin_range(std::string(stage) + (printable ? ": " + std::string(name) : ""));
  }

  void end() {
    if (range_) gpu::end_range(*range_);
    range_.reset();
  }

 private:
  std::optional<std::uint64_t> range_;
};

}  // namespace gradwire
