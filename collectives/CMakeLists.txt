add_subdirectory(reduce)

gradwire_layer(gradwire_collectives
  SOURCES
    algorithms/allreduce.cpp
    algorithms/coded_summands.cpp
    algorithms/collective.cpp
    algorithms/dense_summands.cpp
    algorithms/host_allreduce.cpp
    algorithms/movement.cpp
    algorithms/patterns.cpp
    algorithms/shared_allreduce.cpp
    algorithms/tiered_allreduce.cpp
    exchange.cpp
    shm/doorbell.cpp
    shm/host_window.cpp
    shm/shared_memory.cpp
    topology.cpp
    transport/communicator.cpp
    transport/mpi_process.cpp
    transport/mpi_transport.cpp
  USES gradwire_common gradwire_compression gradwire_reduce MPI::MPI_CXX Threads::Threads)
