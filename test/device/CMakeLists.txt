add_library(fake_gpus OBJECT fake_gpus.cpp fake_nccl.cpp)
add_library(fake_cuda SHARED fake_cuda.cpp)
add_library(gpu_kernel_cases OBJECT kernel_test.cpp)
add_library(gpu_job_cases OBJECT job_test.cpp)
foreach(target fake_gpus fake_cuda gpu_kernel_cases gpu_job_cases)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -O1)
  target_link_libraries(${target} PRIVATE gradwire gradwire_flags GTest::gmock)
endforeach()
target_link_libraries(fake_cuda PRIVATE fake_gpus)

gradwire_test(device_test
  SOURCES faults_test.cpp messages_test.cpp no_gpu_test.cpp simulation_test.cpp store_test.cpp
          streams_test.cpp
  USES fake_gpus hwy::hwy test_support)

# These two run on the double, whose symbols win over the library's by being in the program.
gradwire_test(kernel_test SOURCES fake_cuda.cpp USES fake_gpus gpu_kernel_cases)
gradwire_mpi_test(device_job_test
  SOURCES fake_cuda.cpp USES fake_gpus gpu_job_cases test_support RANKS 1 2 3)

# The same cases on a real GPU.
gradwire_test(gpu_kernel_test USES gpu_kernel_cases)
gradwire_mpi_test(gpu_job_test USES gpu_job_cases test_support RANKS 1 2)
set_tests_properties(gpu_kernel_test gpu_job_test_ranks_1 gpu_job_test_ranks_2 PROPERTIES
  LABELS gpu SKIP_REGULAR_EXPRESSION "this test needs a GPU")

if(GRADWIRE_CUDA_BUILT)
  gradwire_test(cuda_backend_test
    SOURCES cuda_backend_test.cpp $<FILTER:$<TARGET_OBJECTS:gradwire_cuda>,INCLUDE,cuda_backend>
    USES CUDA::toolkit ${CMAKE_DL_LIBS})
  add_library(nvtx_recorder MODULE nvtx_recorder.cpp)
  target_link_libraries(nvtx_recorder PRIVATE gradwire_flags CUDA::toolkit)
endif()
