include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

add_library(snapshot_rig STATIC disk.c handler.c rig.c)
target_link_libraries(snapshot_rig PUBLIC collective_rig PRIVATE pslite_internals)
foreach(call openat pwrite pread fsync close renameat unlinkat sync_file_range)
  target_link_options(snapshot_rig INTERFACE -Wl,--wrap=${call})
endforeach()

foreach(name damage durability failed_loads folders handlers moves summing)
  pslite_suite_program(${name} ONCE)
  target_link_libraries(suite_snapshot_${name} PRIVATE snapshot_rig)
endforeach()

pslite_fuzz_program(fuzz_snapshot fuzz_snapshot.c)
