# These run on the mock driver. tests/gpu/run-real runs them on a GPU.
include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

file(GLOB loops CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/reduce/*.c)
add_library(cuda_mock SHARED mock/core.c mock/kernels.c mock/memory.c mock/streams.c ${loops})
target_link_libraries(cuda_mock PRIVATE m)
target_include_directories(cuda_mock PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src
                                               ${PROJECT_SOURCE_DIR}/include)
set_target_properties(cuda_mock PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/gpu-mock)

add_library(gpu_depot STATIC depot.c)
target_link_libraries(gpu_depot PUBLIC suite_gpu)

# gpu_test(NAME PROGRAM LABELS VARIABLE=VALUE...)
function(gpu_test name program labels)
  add_test(NAME gpu.${name} COMMAND ${program})
  set_tests_properties(gpu.${name} PROPERTIES TIMEOUT 600 LABELS "${labels}" ENVIRONMENT "${ARGN}")
endfunction()

foreach(name buffers faults idle processes streams)
  pslite_test_program(suite_gpu_${name} test_${name}.c USES gpu_depot)
  add_dependencies(suite_programs suite_gpu_${name})
endforeach()
gpu_test(idle suite_gpu_idle gpu)
pslite_test_program(suite_gpu_sums test_sums.c USES gpu_depot reduce_numbers)
gpu_test(sums suite_gpu_sums gpu)
foreach(van shm tcp zmq)
  foreach(name buffers faults processes streams)
    gpu_test(${name}.${van} suite_gpu_${name} gpu PSLITE_TEST_VAN=${van})
  endforeach()
endforeach()

# The shared suite: a sample by default, and every van with every kind of memory under "full".
set(sample model.shm.plain model.tcp.mapped model.zmq.pooled cancel.shm.plain cancel.tcp.plain
           worker.shm.managed worker.tcp.pinned server.zmq.plain order.shm.plain)
# `flow` is left to run-real: the mock takes two mappings for each buffer, and would run out.
foreach(name cancel model order server ticket worker)
  foreach(van shm tcp zmq)
    foreach(kind plain pooled mapped managed pinned)
      set(test ${name}.${van}.${kind})
      set(variables PSLITE_TEST_VAN=${van} PSLITE_TEST_MEMORY=${kind} PSLITE_TEST_SLOW=1)
      if(test IN_LIST sample)
        gpu_test(${test} suite_kv_${name} gpu ${variables})
      else()
        gpu_test(${test} suite_kv_${name} full ${variables})
      endif()
    endforeach()
  endforeach()
endforeach()

if(PSLITE_HAVE_RDMA)
  # It needs a device, so tests/vm/run-rdma runs it.
  pslite_test_program(suite_gpu_rdma test_rdma.c USES gpu_depot mock_host)
  target_link_options(suite_gpu_rdma PRIVATE LINKER:--wrap=rdma_libraries_load)
endif()

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_library(gpu_declarations OBJECT declarations.c)
  target_link_libraries(gpu_declarations PRIVATE pslite_internals)
  target_include_directories(gpu_declarations SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
else()
  message(NOTICE "No CUDA Toolkit: the driver's declarations are not compared with cuda.h.")
endif()
