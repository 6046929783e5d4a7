gradwire_test(bench_test
  SOURCES flags_test.cpp replay_test.cpp
  USES gradwire_bench_parts)

add_library(faulty_allreduce MODULE faulty_allreduce.cpp)
target_link_libraries(faulty_allreduce PRIVATE MPI::MPI_CXX gradwire_flags)

foreach(case collectives compression codec hosts replay store overheads info misuse wrong_values)
  add_test(NAME bench_cli_${case}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cli_test.sh ${case}
            $<TARGET_FILE:gradwire-bench> $<TARGET_FILE:faulty_allreduce>)
  set_tests_properties(bench_cli_${case} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endforeach()
