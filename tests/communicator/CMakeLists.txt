include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(communicator_rig STATIC model.c team.c)
target_link_libraries(communicator_rig PUBLIC collective_rig)

foreach(name calls failures model)
  pslite_suite_program(${name})
  target_link_libraries(suite_communicator_${name} PRIVATE communicator_rig)
  set_tests_properties(communicator.${name}.zmq PROPERTIES LABELS full)
endforeach()
set_tests_properties(communicator.calls.tcp PROPERTIES LABELS full)

pslite_suite_program(memory ONCE)
target_link_libraries(suite_communicator_memory PRIVATE communicator_rig)
target_link_options(suite_communicator_memory PRIVATE LINKER:--wrap=malloc,--wrap=calloc)

if(NOT PSLITE_SANITIZE MATCHES thread) # which would keep a shadow of all 8 GiB of buffers
  pslite_suite_program(huge ONCE)
  target_link_libraries(suite_communicator_huge PRIVATE communicator_rig)
  set_tests_properties(communicator.huge PROPERTIES LABELS full)
endif()

pslite_suite_program(gpu ONCE)
target_link_libraries(suite_communicator_gpu PRIVATE communicator_rig collective_gpu_rig)
add_test(NAME communicator.gpu.hip COMMAND suite_communicator_gpu)
set_tests_properties(communicator.gpu.hip PROPERTIES TIMEOUT 600 LABELS full
                                                     ENVIRONMENT PSLITE_TEST_VENDOR=hip)
