gradwire_test(common_test SOURCES common_test.cpp)
