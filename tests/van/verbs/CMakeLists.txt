pslite_test_program(test_rdma_plan test_rdma_plan.c profiles.c
                    ${PROJECT_SOURCE_DIR}/src/van/verbs/plan.c
                    ${PROJECT_SOURCE_DIR}/src/van/verbs/provider.c
                    USES pslite_internals)
target_include_directories(test_rdma_plan PRIVATE ${PROJECT_SOURCE_DIR}/tests)
add_test(NAME rdma_plan COMMAND test_rdma_plan)
set_tests_properties(rdma_plan PROPERTIES TIMEOUT 60)

# The rest need a device, so tests/vm/run-rdma runs them.
add_library(rdma_mock OBJECT mock.c charges.c iwarp.c pairs.c profiles.c)
target_include_directories(rdma_mock PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(rdma_mock PUBLIC pslite_internals)
target_link_options(rdma_mock INTERFACE -Wl,--wrap=rdma_libraries_load)

foreach(name links providers)
  pslite_test_program(test_rdma_${name} test_rdma_${name}.c sides.c
                      USES rdma_mock van_harness pslite_static)
endforeach()

foreach(name jobs faults)
  pslite_test_program(test_rdma_${name} test_rdma_${name}.c cluster.c cluster_node.c
                      USES rdma_mock suite_support pslite_static)
endforeach()
