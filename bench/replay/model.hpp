// A profile turned into sizes and times, and the least time that any schedule needs for its step.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "bench/replay/profile.hpp"

namespace gradwire::bench {

struct Layer {
  /// Unique in its model.
  std::string name;
  /// Of float32.
  std::size_t elements = 0;
  double forward_seconds = 0;
  double backward_seconds = 0;
};

/// In forward order.
using Model = std::vector<Layer>;

/// The standard replay computes for as long as its gradients need on a 1 Gbit link.
inline constexpr double kStandardElements = 15e6;
inline constexpr double kStandardComputeSeconds = 0.502;

/// Scales a profile to about `elements` in all, or keeps its size if that is 0. A layer's forward
/// time is in proportion to its multiply-adds, and its backward time is twice that.
Model scale_profile(const Profile& profile, double elements, double compute_seconds);

std::size_t total_elements(const Model& model);

/// The step's time over a link with no latency that always carries the earliest layer that is
/// ready, and switches at no cost. Without `overlap` the forward pass waits for every gradient.
double ideal_step_seconds(const Model& model, double seconds_per_element, bool overlap);

}  // namespace gradwire::bench
