# gradwire_example(<name> <source>)
function(gradwire_example name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE gradwire::gradwire gradwire_flags)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
endfunction()

gradwire_example(example-allreduce allreduce.cpp)
gradwire_example(example-allreduce-c allreduce.c)
