# These tests have one real thread, and the second changes stacks behind ThreadSanitizer's back.
if(PSLITE_SANITIZE MATCHES thread)
  return()
endif()

pslite_unit_test(scale)
target_sources(test_simulation_scale PRIVATE large_job.c)
set_tests_properties(simulation.scale PROPERTIES TIMEOUT 300)

set(sources world.c threads.c descriptors.c network.c job.c model.c counters.c collectives.c
            faults.c test_job.c)
pslite_test_program(test_simulation_job ${sources})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source ${sources})
  file(STRINGS ${source} replacements REGEX "^REPLACE\\(")
  list(TRANSFORM replacements REPLACE "^[^,]*, ([a-z0-9_]+),.*" "LINKER:--wrap=\\1")
  target_link_options(test_simulation_job PRIVATE ${replacements})
endforeach()
add_test(NAME simulation.job COMMAND test_simulation_job)
set_tests_properties(simulation.job PROPERTIES TIMEOUT 300)
