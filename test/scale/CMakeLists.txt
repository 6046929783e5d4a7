add_executable(simulate-scale main.cpp timed_job.cpp)
target_link_libraries(simulate-scale PRIVATE gradwire_bench_parts gradwire_flags test_support)

add_test(NAME simulate_scale COMMAND simulate-scale --ranks 8,40 --bytes 1M --elements 1e5)
set_tests_properties(simulate_scale PROPERTIES LABELS in_process TIMEOUT 600)
