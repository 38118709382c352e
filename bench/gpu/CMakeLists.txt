add_executable(bare-gpu copy.c)
target_link_libraries(bare-gpu PRIVATE throughput_work)
