gradwire_layer(gradwire_common
  SOURCES
    compression.cpp
    dtype.cpp
    memory.cpp
    rank_set.cpp
    tensor.cpp
    text.cpp
  USES fmt::fmt)
