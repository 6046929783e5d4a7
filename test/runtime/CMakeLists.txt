gradwire_test(runtime_test
  SOURCES coordinator_test.cpp links_test.cpp norm_test.cpp
    point_to_point_test.cpp residuals_test.cpp settings_test.cpp simulation_test.cpp
  USES test_support nlohmann_json::nlohmann_json)

# The timeline has a thread that writes it.
gradwire_test(observing_test THREADED
  SOURCES observing_test.cpp
  USES test_support nlohmann_json::nlohmann_json)

# It replaces the allocator, and so is a program of its own.
gradwire_test(memory_test SOURCES memory_test.cpp USES test_support)

gradwire_mpi_test(job_test
  SOURCES job_test.cpp
  USES test_support nlohmann_json::nlohmann_json
  RANKS 1 2 3 4
  HOSTS 1,1,1 1,1,1,1,1 2,1,2)

gradwire_mpi_test(driver_test THREADED SOURCES driver_test.cpp USES MPI::MPI_CXX RANKS 1 2)

gradwire_mpi_test(fatal_test THREADED SOURCES fatal_test.cpp USES MPI::MPI_CXX RANKS 2)
set_tests_properties(fatal_test_ranks_2 PROPERTIES PASS_REGULAR_EXPRESSION "every rank passed")

gradwire_mpi_test(limits_test SOURCES limits_test.cpp USES MPI::MPI_CXX RANKS 2)
