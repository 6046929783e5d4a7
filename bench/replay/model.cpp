#include "bench/replay/model.hpp"

#include <algorithm>
#include <cmath>

namespace gradwire::bench {

Model scale_profile(const Profile& profile, double elements, double compute_seconds) {
  double profile_elements = 0;
  double profile_macs = 0;
  for (const ProfileEntry& entry : profile) {
    profile_elements += static_cast<double>(entry.elements);
    profile_macs += static_cast<double>(entry.forward_macs);
  }
  const double scale = elements > 0 ? elements / profile_elements : 1;
  Model model;
  for (const ProfileEntry& entry : profile) {
    const double size = std::round(static_cast<double>(entry.elements) * scale);
    const double forward =
        compute_seconds / 3 * static_cast<double>(entry.forward_macs) / profile_macs;
    model.push_back({.name = std::to_string(model.size()) + "/" + entry.tensor,
                     .elements = std::max<std::size_t>(static_cast<std::size_t>(size), 1),
                     .forward_seconds = forward,
                     .backward_seconds = 2 * forward});
  }
  return model;
}

std::size_t total_elements(const Model& model) {
  std::size_t total = 0;
  for (const Layer& layer : model) total += layer.elements;
  return total;
}

// Every gradient has arrived when a forward pass ends, so the link is idle at the start of each
// backward pass, and one backward pass with the forward pass after it is the steady state.
double ideal_step_seconds(const Model& model, double seconds_per_element, bool overlap) {
  // The link time that each gradient still needs. The newest is the most urgent, so it is a stack.
  struct Transfer {
    std::size_t layer;
    double seconds;
  };
  std::vector<Transfer> waiting;
  double clock = 0;
  for (std::size_t layer = model.size(); layer-- > 0;) {
    double spare = model[layer].backward_seconds;
    clock += spare;
    for (; !waiting.empty() && waiting.back().seconds <= spare; waiting.pop_back()) {
      spare -= waiting.back().seconds;
    }
    if (!waiting.empty()) waiting.back().seconds -= spare;
    waiting.push_back({layer, static_cast<double>(model[layer].elements) * seconds_per_element});
  }

  std::vector<double> arrival(model.size());
  double link_clock = clock;
  for (; !waiting.empty(); waiting.pop_back()) {
    link_clock += waiting.back().seconds;
    arrival[waiting.back().layer] = link_clock;
  }
  if (!overlap) clock = link_clock;
  for (std::size_t layer = 0; layer < model.size(); ++layer) {
    clock = std::max(clock, arrival[layer]) + model[layer].forward_seconds;
  }
  return clock;
}

}  // namespace gradwire::bench
