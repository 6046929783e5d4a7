gradwire_layer(gradwire_common
  SOURCES
    compression.cpp
    dtype.cpp
    memory.cpp
    tensor.cpp
    text.cpp
  USES fmt::fmt)
