# Each source folder is an object library, and libgradwire holds them all.

add_library(gradwire SHARED)
add_library(gradwire::gradwire ALIAS gradwire)
set_target_properties(gradwire PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINKER_LANGUAGE CXX)
target_compile_features(gradwire PUBLIC cxx_std_20)
target_include_directories(gradwire PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# The flags of all our own code. A contracted multiply-add would make results depend on the CPU.
add_library(gradwire_flags INTERFACE)
target_compile_options(gradwire_flags INTERFACE "$<$<COMPILE_LANGUAGE:C,CXX>:\
-Wall;-Wextra;-Wshadow;-ffp-contract=off;-fno-semantic-interposition;\
$<$<BOOL:${GRADWIRE_WERROR}>:-Werror>>")

# gradwire_layer(<name> SOURCES <file>... [USES <target>...])
function(gradwire_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_library(${name} OBJECT ${arg_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PUBLIC ${arg_USES} PRIVATE gradwire_flags)
  target_link_libraries(gradwire PRIVATE $<BUILD_INTERFACE:${name}>)
endfunction()
