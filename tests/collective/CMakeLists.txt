include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(collective_rig STATIC rig.c)
target_link_libraries(collective_rig PUBLIC reduce_numbers)

foreach(name averages collectives failures hosts replacements rounds)
  pslite_suite_program(${name})
  target_link_libraries(suite_collective_${name} PRIVATE collective_rig)
  set_tests_properties(collective.${name}.zmq PROPERTIES LABELS full)
endforeach()

pslite_test_program(collective_client client.c USES suite_support)

pslite_suite_program(gpu ONCE)
target_link_libraries(suite_collective_gpu PRIVATE collective_rig gpu_depot)
