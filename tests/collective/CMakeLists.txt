include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(collective_rig STATIC rig.c)
target_link_libraries(collective_rig PUBLIC reduce_numbers)

foreach(name averages collectives failures hosts replacements resizing rounds)
  pslite_suite_program(${name})
  target_link_libraries(suite_collective_${name} PRIVATE collective_rig)
  set_tests_properties(collective.${name}.zmq PROPERTIES LABELS full)
endforeach()

pslite_test_program(collective_client client.c USES suite_support)

add_library(collective_gpu_rig STATIC gpu_rig.c)
target_link_libraries(collective_gpu_rig PUBLIC collective_rig gpu_depot)

foreach(name gpu_streams gpu_sums gpu_sums_on_hosts)
  pslite_suite_program(${name} ONCE)
  target_link_libraries(suite_collective_${name} PRIVATE collective_gpu_rig)
  add_test(NAME collective.${name}.hip COMMAND suite_collective_${name})
  set_tests_properties(collective.${name}.hip PROPERTIES TIMEOUT 600 LABELS full
                                                         ENVIRONMENT PSLITE_TEST_VENDOR=hip)
endforeach()
