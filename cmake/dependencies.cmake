# Everything comes from system packages: nothing is vendored or downloaded.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  message(FATAL_ERROR
    "gradwire needs an MPI library. On Debian or Ubuntu: apt install libopenmpi-dev openmpi-bin")
endif()
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Boost REQUIRED)
find_package(absl REQUIRED)
find_package(ZLIB REQUIRED)
