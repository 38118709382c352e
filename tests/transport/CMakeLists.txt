pslite_unit_test(loop)

add_library(transport_pair OBJECT memory_van.c pair.c)
add_library(transport_traffic OBJECT traffic.c)
foreach(library transport_pair transport_traffic)
  target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${library} PUBLIC pslite_internals PkgConfig::CMOCKA)
endforeach()
target_link_options(transport_pair INTERFACE LINKER:--wrap=driver_start_thread
                    LINKER:--wrap=clock_gettime)

foreach(layer link window message transient peer probe client server gate)
  pslite_unit_test(${layer} USES transport_pair transport_traffic)
endforeach()

pslite_unit_test(reroute USES transport_pair)
pslite_fuzz_program(fuzz_wire fuzz_wire.c USES transport_pair pslite_static)
