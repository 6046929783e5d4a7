add_library(test_support STATIC cases.cpp cluster.cpp links.cpp network.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(test_support PRIVATE -O2)
target_link_libraries(test_support PUBLIC gradwire PRIVATE gradwire_flags)
