include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(embedding_rig STATIC rig.c)
target_link_libraries(embedding_rig PUBLIC suite_support m)

pslite_suite_program(model)
foreach(name failures gpu limits moves rows snapshots)
  pslite_suite_program(${name} ONCE)
endforeach()
foreach(name failures gpu limits model moves rows snapshots)
  target_link_libraries(suite_embedding_${name} PRIVATE embedding_rig)
endforeach()
target_link_libraries(suite_embedding_gpu PRIVATE suite_gpu)
target_sources(suite_embedding_rows PRIVATE row_digest.c)
