# One suite for every van. The rdma van's run needs a device, and is registered with its own tests.
add_library(van_harness OBJECT harness.c sink.c)
target_include_directories(van_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(van_harness PUBLIC pslite_internals PkgConfig::CMOCKA)

pslite_test_program(test_van test_van.c mock_van.c joined_van.c USES van_harness pslite_static)

foreach(van shm tcp zmq mock joined-tcp plain-tcp)
  add_test(NAME van_suite_${van} COMMAND test_van ${van})
  set_tests_properties(van_suite_${van} PROPERTIES TIMEOUT 300)
endforeach()
