gradwire_test(runtime_test
  SOURCES coordinator_test.cpp settings_test.cpp simulation_test.cpp
  USES test_support)

gradwire_mpi_test(job_test
  SOURCES job_test.cpp
  USES test_support nlohmann_json::nlohmann_json
  RANKS 1 2 3 4
  HOSTS 1,1,1 1,1,1,1,1 2,1,2)
