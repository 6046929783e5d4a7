add_test(NAME installed_package
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-install cmake ${PROJECT_BINARY_DIR})
set_tests_properties(installed_package PROPERTIES LABELS mpi TIMEOUT 600)
