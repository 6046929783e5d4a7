gradwire_layer(gradwire_c
  SOURCES
    boundary.cpp
    collectives.cpp
    residuals.cpp
    runtime.cpp
    store.cpp
  USES fmt::fmt)
target_compile_definitions(gradwire_c PRIVATE GRADWIRE_VERSION="${PROJECT_VERSION}")
target_include_directories(gradwire_c PUBLIC include)
target_include_directories(gradwire PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
