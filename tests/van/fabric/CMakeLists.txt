pslite_unit_test(sysfs)
if(NOT PSLITE_HAVE_FABRIC)
  return()
endif()

set(mock_folder ${PROJECT_BINARY_DIR}/tests/efa-mock)
add_library(efa_mock SHARED mock/library.c mock/endpoint.c)
target_include_directories(efa_mock PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src)
target_include_directories(efa_mock SYSTEM PRIVATE ${PSLITE_FABRIC_INCLUDE_DIR})
target_link_libraries(efa_mock PRIVATE ${CMAKE_DL_LIBS})
target_link_options(efa_mock PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/mock/versions.map)
set_target_properties(efa_mock PROPERTIES OUTPUT_NAME fabric SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${mock_folder})

pslite_test_program(test_fabric_links test_fabric_links.c USES van_harness pslite_static)
pslite_test_program(test_fabric_efa test_fabric_efa.c USES gpu_depot)
target_link_options(test_fabric_efa PRIVATE LINKER:--wrap=efa_is_present)
add_dependencies(test_fabric_efa efa_mock)

# The three libraries. scripts/test installs libfabric 2 beside the build, and its tests are disabled
# if it is missing.
set(mock FI_PROVIDER=efa LD_LIBRARY_PATH=${mock_folder})
set(system FI_PROVIDER=tcp LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp)
get_filename_component(newer_folder ${PROJECT_BINARY_DIR}/../libfabric/lib ABSOLUTE)
set(newer ${system} LD_LIBRARY_PATH=${newer_folder})

# fabric_test(NAME LIBRARY COMMAND...). It has the label "full" unless it is in `sample`.
set(sample van.mock links.mock efa.mock kv_cancel.mock links.newer signals.system closing.system)
function(fabric_test name library)
  set(test fabric.${name}.${library})
  add_test(NAME ${test} COMMAND ${ARGN})
  set_tests_properties(${test} PROPERTIES TIMEOUT 600 ENVIRONMENT "PSLITE_TEST_VAN=fabric;${${library}}")
  if(NOT ${name}.${library} IN_LIST sample)
    set_tests_properties(${test} PROPERTIES LABELS full)
  endif()
  # ThreadSanitizer cannot see the locks of a library that it has not instrumented.
  if((library STREQUAL newer AND NOT EXISTS ${newer_folder}/libfabric.so.1)
     OR (PSLITE_SANITIZE MATCHES thread AND NOT library STREQUAL mock))
    set_tests_properties(${test} PROPERTIES DISABLED ON)
  endif()
endfunction()

fabric_test(efa mock test_fabric_efa)
fabric_test(signals system test_fabric_links 127.0.0.1 a_peer_that_answers*)
fabric_test(closing system test_fabric_links 127.0.0.1 closing*)
foreach(library mock system newer)
  fabric_test(van ${library} test_van fabric)
  fabric_test(links ${library} test_fabric_links)
endforeach()
foreach(suite kv_cancel kv_given_up kv_model kv_resizing kv_stall node_guests node_leave node_memory)
  foreach(library mock newer)
    fabric_test(${suite} ${library} suite_${suite})
  endforeach()
endforeach()
