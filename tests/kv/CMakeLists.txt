include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

foreach(name agreement bad_calls cancel flow given_up lending model order resizing server sparse stall steady
             ticket worker)
  pslite_suite_program(${name})
endforeach()
pslite_suite_program(placement ONCE)
if(NOT PSLITE_SANITIZE MATCHES thread) # whose shadow of these values would not fit in memory
  pslite_suite_program(huge FULL)
endif()

if(PSLITE_SANITIZE MATCHES address)
  pslite_test_program(second_reply second_reply.c USES suite_support)
  add_test(NAME kv.second_reply COMMAND second_reply)
  set_tests_properties(kv.second_reply PROPERTIES PASS_REGULAR_EXPRESSION
                                                  "heap-use-after-free.*pslite_reply")
endif()

foreach(function malloc calloc realloc aligned_alloc posix_memalign mmap)
  target_link_options(suite_kv_steady PRIVATE LINKER:--wrap=${function})
endforeach()

# These also run on GPU buffers: see tests/gpu/CMakeLists.txt.
foreach(name cancel flow model order resizing server ticket worker)
  target_link_libraries(suite_kv_${name} PRIVATE suite_shadow)
endforeach()
