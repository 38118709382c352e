# The bare limits that bench/run measures pslite against. None of them links pslite.
find_package(PkgConfig REQUIRED)
pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq)

add_library(bare_driver OBJECT baselines/driver.c)
target_link_libraries(bare_driver PUBLIC throughput_work)
foreach(name memcpy socket zmq)
  add_executable(bare-${name} baselines/${name}.c)
  target_link_libraries(bare-${name} PRIVATE bare_driver)
endforeach()
target_link_libraries(bare-zmq PRIVATE PkgConfig::ZMQ)

pslite_add_subfolders()
