include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

pslite_suite_program(store)
target_link_libraries(suite_table_store PRIVATE collective_rig)
set_tests_properties(table.store.zmq PROPERTIES LABELS full)

pslite_suite_program(shards ONCE)
target_link_libraries(suite_table_shards PRIVATE reduce_numbers)
