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

/// How far an allreduce of standard normal values may lie from the sum of values_sent, because an
/// integer codec has rounded it again.
double rounding_of_sums(const Compression& compression, int ranks);

}  // namespace gradwire::bench
