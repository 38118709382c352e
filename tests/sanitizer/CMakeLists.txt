if(PSLITE_SANITIZE MATCHES address)
  add_library(thread_local_module MODULE thread_local_module.c)
  pslite_unit_test(thread_local)
  add_dependencies(test_sanitizer_thread_local thread_local_module)
  target_compile_definitions(test_sanitizer_thread_local
                             PRIVATE MODULE="$<TARGET_FILE:thread_local_module>")
endif()
