include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(aggregate_rig STATIC rig.c)
target_link_libraries(aggregate_rig PUBLIC suite_support m)

pslite_suite_program(loops ONCE)
target_link_libraries(suite_aggregate_loops PRIVATE aggregate_rig)
foreach(name averages collectives failures replacements rounds store)
  pslite_suite_program(${name})
  target_link_libraries(suite_aggregate_${name} PRIVATE aggregate_rig)
  set_tests_properties(aggregate.${name}.zmq PROPERTIES LABELS full)
endforeach()

pslite_test_program(aggregate_client client.c USES suite_support)

pslite_suite_program(gpu ONCE)
target_link_libraries(suite_aggregate_gpu PRIVATE aggregate_rig gpu_depot)
