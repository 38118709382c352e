include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(publishing_rig STATIC rig.c)
target_link_libraries(publishing_rig PUBLIC embedding_rig pslite_internals)

pslite_suite_program(races)
foreach(name calls failures gpu moves)
  pslite_suite_program(${name} ONCE)
endforeach()
foreach(name calls failures gpu moves races)
  target_link_libraries(suite_publishing_${name} PRIVATE publishing_rig)
endforeach()
target_link_libraries(suite_publishing_gpu PRIVATE suite_gpu)
foreach(name failures moves)
  target_sources(suite_publishing_${name} PRIVATE pause.c)
  target_link_options(suite_publishing_${name} PRIVATE
                      "LINKER:--wrap=pslite_push,--wrap=pslite_pull,--wrap=pslite_push_pull")
endforeach()
