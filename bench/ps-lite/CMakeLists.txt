# Programs on ps-lite's interface, built against include/ps. Skipped without a C++ compiler.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  return()
endif()
enable_language(CXX)
find_package(Threads REQUIRED)

foreach(name throughput sparse)
  add_executable(ps-${name} ${name}.cc)
  target_link_libraries(ps-${name} PRIVATE throughput_work pslite Threads::Threads)
  set_target_properties(ps-${name} PROPERTIES CXX_STANDARD 11)
endforeach()
