find_package(GTest REQUIRED)

# What the sanitizers' presets build: the suites with these labels.
add_custom_target(in_process_tests)
add_custom_target(threaded_tests)

function(gradwire_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "THREADED" "" "SOURCES;USES;RANKS;HOSTS")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -O1)  # builds in half the time of -O3
  target_link_libraries(${name} PRIVATE
    gradwire gradwire_flags fmt::fmt GTest::gmock GTest::gtest_main ${arg_USES})
endfunction()

# gradwire_test(<name> [THREADED] SOURCES <file>... [USES <target>...]): a suite that runs in one
# process. ThreadSanitizer runs a THREADED one.
function(gradwire_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "THREADED" "" "SOURCES;USES")
  gradwire_test_program(${ARGV})
  add_dependencies(in_process_tests ${name})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set(labels in_process)
  if(arg_THREADED)
    list(APPEND labels threaded)
    add_dependencies(threaded_tests ${name})
  endif()
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" TIMEOUT 600)
endfunction()

# gradwire_mpi_test(<name> [THREADED] SOURCES <file>... [USES <target>...] RANKS <n>...
#                   [HOSTS <slots>...]):
# a suite that every rank runs, on this host and on namespace hosts with such slots as 2,1,2.
# The sanitizers run a THREADED one too.
function(gradwire_mpi_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "THREADED" "" "SOURCES;USES;RANKS;HOSTS")
  gradwire_test_program(${ARGV})
  set(suite $<TARGET_FILE:${name}> --gtest_brief=1)
  # At its own limit CTest kills by-rank, which then cannot print what the ranks have written.
  set(by_rank timeout --foreground 580 ${PROJECT_SOURCE_DIR}/scripts/lib/by-rank)
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${name}_ranks_${ranks}
      COMMAND ${by_rank} ${MPIEXEC_EXECUTABLE} -np ${ranks} -- ${suite})
    list(APPEND tests ${name}_ranks_${ranks})
  endforeach()
  foreach(slots IN LISTS arg_HOSTS)
    string(REPLACE "," ";" hosts ${slots})
    list(LENGTH hosts hosts)
    string(REPLACE "," "+" ranks ${slots})
    math(EXPR ranks ${ranks})
    add_test(NAME ${name}_hosts_${slots}
      COMMAND ${by_rank} env NETLAB_SLOTS=${slots} ${PROJECT_SOURCE_DIR}/scripts/netlab ${hosts} none
              ${MPIEXEC_EXECUTABLE} -np ${ranks} -- ${suite})
    list(APPEND tests ${name}_hosts_${slots})
  endforeach()
  set(environment
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_hwloc_base_binding_policy=none
    LSAN_OPTIONS=detect_leaks=0)  # MPI leaks, and so does a failed runtime, on purpose
  set(labels mpi)
  if(arg_THREADED)
    list(APPEND labels threaded)
    add_dependencies(threaded_tests ${name})
  endif()
  set_tests_properties(${tests} PROPERTIES
    LABELS "${labels}" TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
endfunction()

add_subdirectory(bench)
add_subdirectory(c)
add_subdirectory(collectives)
add_subdirectory(common)
add_subdirectory(compression)
add_subdirectory(device)
add_subdirectory(fuzz)
add_subdirectory(install)
add_subdirectory(runtime)
add_subdirectory(runtime/store)
add_subdirectory(scale)
add_subdirectory(scheduler)
add_subdirectory(support)
