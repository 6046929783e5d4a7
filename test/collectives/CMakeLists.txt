add_subdirectory(reduce)

gradwire_test(algorithms_test SOURCES algorithms_test.cpp)
