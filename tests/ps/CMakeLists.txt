# The program that test_face.py runs as every node of its jobs.
enable_language(CXX)
find_package(Threads REQUIRED)

add_executable(ps_scenarios main.cc answers.cc arrays.cc exits.cc failures.cc jobs.cc resources.cc
               stores.cc values.cc)
target_link_libraries(ps_scenarios PRIVATE pslite Threads::Threads)
target_compile_definitions(ps_scenarios PRIVATE PSLITE_USE_DMLC_CORE=0)
# Optimising would treble the time that it takes to build.
target_compile_options(ps_scenarios PRIVATE -O0 -g1)
set_target_properties(ps_scenarios PROPERTIES CXX_STANDARD 11 CXX_EXTENSIONS OFF
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
