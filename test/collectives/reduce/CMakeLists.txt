gradwire_test(reduce_test SOURCES reduce_test.cpp USES hwy::hwy)
