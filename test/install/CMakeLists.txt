add_test(NAME installed_package
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-install cmake ${PROJECT_BINARY_DIR})
set_tests_properties(installed_package PROPERTIES LABELS mpi TIMEOUT 600)
add_test(NAME install_no_mpi COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-install no-mpi)
set_tests_properties(install_no_mpi PROPERTIES LABELS in_process TIMEOUT 120)
