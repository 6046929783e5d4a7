// The codecs that run on the CPU.
#pragma once

#include "compression/codec.hpp"

namespace gradwire {

/// `half_type` is float16 or bfloat16.
std::unique_ptr<Codec> make_half_codec(DType half_type);
std::unique_ptr<Codec> make_integer_codec(unsigned bits);
std::unique_ptr<Codec> make_two_bit_codec(float threshold);
std::unique_ptr<Codec> make_threshold_codec(float threshold);
std::unique_ptr<Codec> make_top_k_codec(double ratio);

}  // namespace gradwire
