add_executable(summing summing.c)
target_link_libraries(summing PRIVATE pslite)

add_executable(collectives collectives.c)
target_link_libraries(collectives PRIVATE pslite)

add_executable(first first.c)
target_link_libraries(first PRIVATE pslite)

# The work of pslite-throughput without the transport, which the baselines in bench/ share.
add_library(throughput_work STATIC throughput/floats.c throughput/gpu.c throughput/latency.c
                                   throughput/work.c)
target_include_directories(throughput_work PUBLIC .)
target_link_libraries(throughput_work PUBLIC m ${CMAKE_DL_LIBS})
set_source_files_properties(throughput/floats.c PROPERTIES COMPILE_OPTIONS -O3)

add_executable(pslite-throughput throughput/block.c throughput/main.c throughput/report.c
                                 throughput/server.c throughput/traffic.c throughput/worker.c)
target_link_libraries(pslite-throughput PRIVATE throughput_work pslite)
install(TARGETS pslite-throughput)

pslite_add_subfolders()
