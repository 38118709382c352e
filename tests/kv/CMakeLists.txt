include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

foreach(name bad_calls cancel flow model order server sparse stall steady ticket worker)
  pslite_suite_program(${name})
endforeach()
pslite_suite_program(placement ONCE)
if(NOT PSLITE_SANITIZE MATCHES thread) # whose shadow of these values would not fit in memory
  pslite_suite_program(huge FULL)
endif()

foreach(function malloc calloc realloc aligned_alloc posix_memalign mmap)
  target_link_options(suite_kv_steady PRIVATE LINKER:--wrap=${function})
endforeach()

# These also run on GPU buffers: see tests/gpu/CMakeLists.txt.
foreach(name cancel flow model order server ticket worker)
  target_link_libraries(suite_kv_${name} PRIVATE suite_shadow)
endforeach()
