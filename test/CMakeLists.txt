find_package(GTest REQUIRED)

# gradwire_test(<name> SOURCES <file>... [USES <target>...]): a suite that runs in one process.
function(gradwire_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -O1)  # builds in half the time of -O3
  target_link_libraries(${name} PRIVATE
    gradwire gradwire_flags fmt::fmt GTest::gmock GTest::gtest_main ${arg_USES})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS in_process TIMEOUT 600)
endfunction()

add_subdirectory(bench)
add_subdirectory(collectives/reduce)
add_subdirectory(common)
add_subdirectory(compression)
add_subdirectory(install)
add_subdirectory(runtime/store)
add_subdirectory(scheduler)
