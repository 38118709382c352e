# The programs that bench/aggregate/run measures with.
add_executable(bench-loops loops.c)
target_link_libraries(bench-loops PRIVATE pslite_static pslite_internals)
target_compile_options(bench-loops PRIVATE -O3)

foreach(name keys reduce)
  add_executable(bench-${name} ${name}.c)
  target_link_libraries(bench-${name} PRIVATE pslite)
endforeach()
