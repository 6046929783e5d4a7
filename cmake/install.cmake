# What `cmake --install` puts in place, and what goes into a wheel.

if(SKBUILD)
  # The package folder holds everything. A wheel cannot carry the symlinks of a versioned library.
  set_property(TARGET gradwire PROPERTY VERSION)
  set_property(TARGET gradwire PROPERTY SOVERSION)
  set_target_properties(gradwire gradwire_python gradwire-bench PROPERTIES
    INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS gradwire gradwire_python gradwire-bench DESTINATION gradwire COMPONENT wheel)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradwire)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(gradwire-bench PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
# An MPI outside the loader's usual folders must still be found.
set_target_properties(gradwire gradwire-bench PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS gradwire EXPORT gradwire)
install(TARGETS gradwire-bench)
install(DIRECTORY include/ bindings/c/include/ TYPE INCLUDE)

# The public headers name no other library, so the exported target is the whole package.
install(EXPORT gradwire NAMESPACE gradwire:: FILE gradwire-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(gradwire-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradwire-config-version.cmake DESTINATION ${package_dir})
