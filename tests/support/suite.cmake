include_guard(GLOBAL)

add_custom_target(suite_programs)

# pslite_suite_program(NAME [ONCE] [FULL]): builds test_NAME.c as suite_FOLDER_NAME, and registers
# it for each van that needs no device, or just once. FULL gives it the label "full".
function(pslite_suite_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ONCE;FULL" "" "")
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(program suite_${folder}_${name})
  pslite_test_program(${program} test_${name}.c USES suite_support)
  add_dependencies(suite_programs ${program})
  if(arg_ONCE)
    add_test(NAME ${folder}.${name} COMMAND ${program})
    set_tests_properties(${folder}.${name} PROPERTIES TIMEOUT 600 LABELS suite)
    return()
  endif()
  foreach(van shm tcp zmq)
    set(test ${folder}.${name}.${van})
    add_test(NAME ${test} COMMAND ${program})
    set_tests_properties(${test} PROPERTIES TIMEOUT 600 LABELS "suite;${van}"
                                            ENVIRONMENT PSLITE_TEST_VAN=${van})
    if(arg_FULL)
      set_tests_properties(${test} PROPERTIES TIMEOUT 1800 LABELS full RUN_SERIAL ON)
    endif()
  endforeach()
endfunction()
