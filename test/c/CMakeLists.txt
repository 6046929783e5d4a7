gradwire_mpi_test(c_abi_test SOURCES collectives_test.cpp store_test.cpp RANKS 1 2 3)
