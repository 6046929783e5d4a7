gradwire_layer(gradwire_reduce
  SOURCES
    floating.cpp
    integers.cpp
    reduce.cpp
  USES hwy::hwy)
