# What the tcp and zmq vans owe alike, and both of them over IPv6 where the loopback has it.
add_library(van_raw_client OBJECT raw_client.c ${PROJECT_SOURCE_DIR}/src/van/sockets.c)
target_link_libraries(van_raw_client PUBLIC van_harness)

pslite_test_program(test_van_sockets test_sockets.c USES van_raw_client van_harness pslite_static)

execute_process(COMMAND grep -q "^0*1 " /proc/net/if_inet6 RESULT_VARIABLE lacks_ipv6 ERROR_QUIET)
foreach(van tcp zmq)
  add_test(NAME van_sockets_${van} COMMAND test_van_sockets ${van})
  add_test(NAME van_sockets_${van}_ipv6 COMMAND test_van_sockets ${van} ::1)
  set_tests_properties(van_sockets_${van} van_sockets_${van}_ipv6 PROPERTIES TIMEOUT 300)
  if(lacks_ipv6)
    set_tests_properties(van_sockets_${van}_ipv6 PROPERTIES DISABLED ON)
  endif()
endforeach()
