include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(reduce_numbers STATIC numbers.c)
target_link_libraries(reduce_numbers PUBLIC suite_support m)

pslite_suite_program(loops ONCE)
target_link_libraries(suite_reduce_loops PRIVATE reduce_numbers)
