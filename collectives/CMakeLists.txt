add_subdirectory(reduce)

gradwire_layer(gradwire_collectives
  SOURCES
    algorithms/allreduce.cpp
    algorithms/coded_reducer.cpp
    algorithms/collective.cpp
    algorithms/dense_reducer.cpp
    algorithms/halves.cpp
    algorithms/within_host_allreduce.cpp
    algorithms/movement.cpp
    algorithms/patterns.cpp
    algorithms/hierarchical_allreduce.cpp
    algorithms/two_level_allreduce.cpp
    exchange.cpp
    shm/doorbell.cpp
    shm/shared_cells.cpp
    shm/shared_ring.cpp
    shm/shared_memory.cpp
    topology.cpp
    transport/communicator.cpp
    transport/mpi_process.cpp
    transport/mpi_transport.cpp
  USES gradwire_common gradwire_compression gradwire_reduce MPI::MPI_CXX Threads::Threads)
