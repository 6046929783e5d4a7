# The extension gradwire._core. An ordinary build stages an importable package in <build>/python.

set(GRADWIRE_PYTHON AUTO CACHE STRING "Build the Python package: AUTO, ON or OFF")
if(NOT GRADWIRE_PYTHON)
  return()
endif()

# With no interpreter named or active, try the virtual environment that scripts/ keeps.
if(NOT Python_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV})
  foreach(venv "$ENV{GW_VENV}" "$ENV{GW_CACHE}/venv" "$ENV{XDG_CACHE_HOME}/gradwire/venv"
               "$ENV{HOME}/.cache/gradwire/venv")
    if(EXISTS "${venv}/pyvenv.cfg")
      set(Python_EXECUTABLE "${venv}/bin/python")
      break()
    endif()
  endforeach()
endif()

find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
  set(needs "Python 3.10 or newer, its headers (apt install python3-dev) and `pip install nanobind`")
  if(NOT GRADWIRE_PYTHON STREQUAL "AUTO")
    message(FATAL_ERROR "The Python package needs ${needs}")
  endif()
  message(STATUS "Skipping the Python package, which needs ${needs}")
  return()
endif()

nanobind_add_module(gradwire_python NB_DOMAIN gradwire NB_SUPPRESS_WARNINGS NOMINSIZE
  extension/group.cpp
  extension/handover.cpp
  extension/module.cpp
  extension/residuals.cpp
  extension/runtime.cpp
  extension/store.cpp
  extension/tensors.cpp)
target_include_directories(gradwire_python PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(gradwire_python PRIVATE GRADWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradwire_python PRIVATE gradwire gradwire_flags)
set_target_properties(gradwire_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/gradwire)
configure_file(staged_init.py.in ${PROJECT_BINARY_DIR}/python/gradwire/__init__.py @ONLY)
