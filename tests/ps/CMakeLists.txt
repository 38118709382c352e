# The programs that test_scenarios.py runs as every node of its jobs.
enable_language(CXX)
find_package(Threads REQUIRED)

add_library(ps_main OBJECT main.cc)
target_link_libraries(ps_main PUBLIC pslite Threads::Threads)
target_compile_definitions(ps_main PUBLIC PSLITE_USE_DMLC_CORE=0)
# Optimising would treble the time that it takes to build.
target_compile_options(ps_main PUBLIC -O0 -g1)

add_executable(ps_scenarios answers.cc arrays.cc blocking.cc exits.cc failures.cc fork.cc gpu.cc
               jobs.cc stores.cc threads.cc values.cc)
target_compile_definitions(ps_scenarios
                           PRIVATE CUDA_MOCK="${PROJECT_BINARY_DIR}/tests/gpu-mock/libcuda.so.1")
add_dependencies(ps_scenarios cuda_mock)
# Most of the time goes into the headers, so compile them twice and not once for each file. Clang's
# build keeps the files apart, for clang-tidy.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_target_properties(ps_scenarios PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
endif()
add_executable(ps_memory memory.cc)
target_link_libraries(ps_scenarios PRIVATE ps_main)
target_link_libraries(ps_memory PRIVATE ps_main)
set_target_properties(ps_main ps_scenarios ps_memory PROPERTIES CXX_STANDARD 11 CXX_EXTENSIONS OFF
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
