# A project of somebody else's, in C alone or in C++ alone, built against an installed gradwire.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES ${LANGUAGE})

find_package(gradwire 0.1 REQUIRED)
add_executable(consumer ${SOURCE})
target_link_libraries(consumer PRIVATE gradwire::gradwire)
