include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

foreach(name command job leave memory vans)
  pslite_suite_program(${name})
endforeach()
pslite_suite_program(interface ONCE)
