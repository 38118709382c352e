include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

foreach(name command guests job leave memory vans)
  pslite_suite_program(${name})
endforeach()
pslite_suite_program(interface ONCE)

if(NOT PSLITE_SANITIZE MATCHES thread) # which lets no child of a threaded process start threads
  pslite_suite_program(exhaustion)
  foreach(function malloc calloc realloc aligned_alloc strdup mmap pthread_create socket eventfd
                   epoll_create1 memfd_create)
    target_link_options(suite_node_exhaustion PRIVATE LINKER:--wrap=${function})
  endforeach()
  set_tests_properties(node.exhaustion.tcp node.exhaustion.zmq PROPERTIES LABELS full)
endif()

foreach(van shm tcp)
  add_test(NAME node.thousand_guests.${van} COMMAND suite_node_guests leave_nothing_behind)
  set_tests_properties(node.thousand_guests.${van} PROPERTIES TIMEOUT 1800 LABELS full ENVIRONMENT
                       "PSLITE_TEST_VAN=${van};PSLITE_TEST_GUESTS=1000")
endforeach()
