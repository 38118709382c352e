pslite_test_program(test_van_zmq test_zmq.c USES van_raw_client van_harness pslite_static)
target_link_options(test_van_zmq PRIVATE LINKER:--wrap=calloc)
add_test(NAME van_zmq COMMAND test_van_zmq)
add_test(NAME van_suite_zmq_encrypted COMMAND test_van zmq)
add_test(NAME van_sockets_zmq_encrypted COMMAND test_van_sockets zmq)
set_tests_properties(van_zmq van_suite_zmq_encrypted van_sockets_zmq_encrypted
                     PROPERTIES TIMEOUT 300)
set_property(TEST van_suite_zmq_encrypted van_sockets_zmq_encrypted APPEND
             PROPERTY ENVIRONMENT PSLITE_ENCRYPT=1 PSLITE_TOKEN=a-token-for-the-tests)
