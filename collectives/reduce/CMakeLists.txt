gradwire_layer(gradwire_reduce
  SOURCES
    copy.cpp
    floating.cpp
    integers.cpp
    reduce.cpp
    squares.cpp
  USES hwy::hwy)
