find_package(Boost CONFIG REQUIRED COMPONENTS program_options)

# The profiles are compiled in, so that the program needs no files beside it.
set(GRADWIRE_PROFILES "")
foreach(name vgg19 resnet50 gpt2)
  file(READ profiles/${name}.csv text)
  string(APPEND GRADWIRE_PROFILES "{\"${name}\", R\"(${text})\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS profiles/${name}.csv)
endforeach()
file(CONFIGURE OUTPUT built_in_profiles.inc CONTENT "@GRADWIRE_PROFILES@" @ONLY)

# What the commands share, and the tests reach.
add_library(gradwire_bench_parts STATIC
  device/codec_trial.cpp
  device/gpu.cpp
  harness/contest.cpp
  harness/flags.cpp
  harness/job.cpp
  harness/meters.cpp
  harness/report.cpp
  replay/model.cpp
  replay/profile.cpp
  replay/replay.cpp
  workload/elements.cpp
  workload/pattern.cpp
  workload/reference_codec.cpp
  workload/sweep.cpp
  workload/workload.cpp)
target_include_directories(gradwire_bench_parts
  PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gradwire_bench_parts
  PUBLIC gradwire fmt::fmt MPI::MPI_CXX
  PRIVATE gradwire_flags Boost::program_options nlohmann_json::nlohmann_json)

add_executable(gradwire-bench
  commands/codec.cpp
  commands/collective.cpp
  commands/info.cpp
  commands/pending.cpp
  commands/replay.cpp
  commands/store.cpp
  commands/tracing.cpp
  commands/urgent.cpp
  main.cpp
  store/dense.cpp
  store/tables.cpp
  store/unbounded.cpp)
target_link_libraries(gradwire-bench PRIVATE gradwire_bench_parts gradwire_flags)
