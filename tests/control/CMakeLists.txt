add_library(control_rig OBJECT rig.c scripted_job.c)
target_include_directories(control_rig PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(control_rig PRIVATE pslite_internals PkgConfig::CMOCKA)

foreach(topic starting running losses strangers scheduler restart planner moves)
  pslite_test_program(test_control_${topic} test_${topic}.c
                      USES control_rig pslite_static)
  add_test(NAME control.${topic} COMMAND test_control_${topic})
  set_tests_properties(control.${topic} PROPERTIES TIMEOUT 300)
endforeach()

pslite_fuzz_program(fuzz_control fuzz_control.c USES pslite_static)

include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)
pslite_suite_program(embedded ONCE)
pslite_suite_program(drains ONCE)
