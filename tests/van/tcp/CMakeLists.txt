pslite_test_program(test_van_tcp test_tcp.c USES van_raw_client van_harness pslite_static)
# The test counts the van's system calls.
foreach(call send sendmsg recv recvmsg epoll_wait epoll_ctl)
  target_link_options(test_van_tcp PRIVATE LINKER:--wrap=${call})
endforeach()
add_test(NAME van_tcp COMMAND test_van_tcp)
set_tests_properties(van_tcp PROPERTIES TIMEOUT 300)
