// What the codecs must send, written plainly from their definitions, to check results against.
#pragma once

#include <vector>

#include "gradwire/compression.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire::bench {

/// The values that a rank sends on the last of `steps` steps, when every step has the same finite,
/// dense `gradient` and the residual starts at zero.
std::vector<float> values_sent(const Compression& compression, const TensorView& gradient,
                               int steps);

}  // namespace gradwire::bench
