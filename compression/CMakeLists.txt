gradwire_layer(gradwire_compression
  SOURCES
    codec.cpp
    cpu/decode_kernels.cpp
    cpu/encode_kernels.cpp
    cpu/half_codec.cpp
    cpu/integer_codec.cpp
    cpu/integer_kernels.cpp
    cpu/sparse_block.cpp
    cpu/sparse_codec.cpp
    cpu/top_k.cpp
    cpu/two_bit_codec.cpp
  USES hwy::hwy)
