# The programs that bench/aggregate/run measures with.
add_executable(bench-loops loops.c)
target_link_libraries(bench-loops PRIVATE pslite_static pslite_internals)
target_compile_options(bench-loops PRIVATE -O3)

foreach(name keys reduce)
  add_executable(bench-${name} ${name}.c)
  target_link_libraries(bench-${name} PRIVATE pslite)
endforeach()

# ps-lite's side of the comparison also builds against include/ps.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_executable(ps-keys ps_keys.cc)
  target_link_libraries(ps-keys PRIVATE pslite pthread)
  set_target_properties(ps-keys PROPERTIES CXX_STANDARD 11)
endif()
