# Each is a job that measures one promise other than plain throughput.
add_library(scenario_job OBJECT job.c usage.c)
target_link_libraries(scenario_job PUBLIC throughput_work pslite)
foreach(name footprint handlers overlap passing priority publish sparse transfer)
  add_executable(scenario-${name} ${name}.c)
  target_link_libraries(scenario-${name} PRIVATE scenario_job)
endforeach()

add_executable(long-path long_path.c)
add_executable(summing-load summing_load.c)
target_link_libraries(summing-load PRIVATE throughput_work pslite)
