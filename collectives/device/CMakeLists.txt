# The GPU path. All of it is plain C++ that every build has, except for what lies behind the seam.
gradwire_layer(gradwire_device
  SOURCES
    coder.cpp
    context.cpp
    guarded_backend.cpp
    link.cpp
    norm.cpp
    port.cpp
    residual.cpp
    staged.cpp
    staged_blocks.cpp
    ../nccl/coded.cpp
    ../nccl/dense.cpp
  USES gradwire_collectives)

if(NOT GRADWIRE_CUDA_BUILT)
  gradwire_layer(gradwire_cuda SOURCES no_cuda.cpp)
  return()
endif()

gradwire_layer(gradwire_cuda
  SOURCES cuda_backend.cpp launch.cu ../nccl/loader.cpp
  USES fmt::fmt CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(gradwire_cuda PRIVATE GRADWIRE_NCCL_VERSION=${GRADWIRE_NCCL_VERSION})
# With no fused multiply-add the GPU gives the CPU's bits. A spill or a stack frame is a warning.
target_compile_options(gradwire_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:\
--expt-relaxed-constexpr;--fmad=false;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage;\
$<$<BOOL:${GRADWIRE_WERROR}>:-Werror=all-warnings>>")

if(GRADWIRE_NCCL_VERSION)
  add_library(gradwire_nccl MODULE ../nccl/library.cpp)
  target_include_directories(gradwire_nccl PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(gradwire_nccl PRIVATE gradwire_flags gradwire_nccl_library Threads::Threads)
  target_link_options(gradwire_nccl PRIVATE LINKER:--no-undefined)
  set_target_properties(gradwire_nccl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(gradwire gradwire_nccl)
  if(SKBUILD)
    install(TARGETS gradwire_nccl DESTINATION gradwire COMPONENT wheel)
  else()
    install(TARGETS gradwire_nccl DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endif()
