# The bare limits that bench/run measures pslite against. None of them links pslite.
add_library(bare_driver OBJECT baselines/driver.c)
target_link_libraries(bare_driver PUBLIC throughput_work)
foreach(name memcpy socket zmq)
  add_executable(bare-${name} baselines/${name}.c)
  target_link_libraries(bare-${name} PRIVATE bare_driver)
endforeach()
target_include_directories(bare-zmq SYSTEM PRIVATE ${ZMQ_INCLUDE_DIRS})
target_link_libraries(bare-zmq PRIVATE ${ZMQ_LINK_LIBRARIES})

pslite_add_subfolders()
