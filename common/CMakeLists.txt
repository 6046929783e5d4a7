gradwire_layer(gradwire_common
  SOURCES
    algorithm_choice.cpp
    caches.cpp
    compression.cpp
    dtype.cpp
    growing_memory.cpp
    memory.cpp
    rank_set.cpp
    tensor.cpp
    text.cpp
  USES fmt::fmt)
