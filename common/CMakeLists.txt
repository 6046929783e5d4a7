gradwire_layer(gradwire_common
  SOURCES
    dtype.cpp
    memory.cpp
    tensor.cpp
    text.cpp
  USES fmt::fmt)
