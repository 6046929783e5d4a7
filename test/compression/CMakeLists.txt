gradwire_test(codec_test SOURCES bad_input_test.cpp codec_test.cpp integers_test.cpp USES hwy::hwy)
