include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(communicator_rig STATIC model.c team.c)
target_link_libraries(communicator_rig PUBLIC collective_rig)

foreach(name calls failures model)
  pslite_suite_program(${name})
  target_link_libraries(suite_communicator_${name} PRIVATE communicator_rig)
  set_tests_properties(communicator.${name}.zmq PROPERTIES LABELS full)
endforeach()
set_tests_properties(communicator.calls.tcp PROPERTIES LABELS full)
