# These run on the mocks of CUDA and HIP. tests/gpu/run-real runs them on a GPU.
include(${PROJECT_SOURCE_DIR}/tests/support/suite.cmake)

include_directories(${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src
                    ${PROJECT_SOURCE_DIR}/include)

# stand_in(TARGET FOLDER NAME SOURCES...): builds tests/FOLDER/libNAME.so, which keeps to its own
# symbols in a process that has several.
function(stand_in target folder name)
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE m)
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/${folder})
endfunction()

file(GLOB loops CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/reduce/*.c)
list(FILTER loops EXCLUDE REGEX "/combine\\.c$")
add_library(mock_driver OBJECT mock/core.c mock/kernels.c mock/memory.c mock/streams.c ${loops})
add_library(hip_calls OBJECT hip/core.c hip/memory.c hip/streams.c)
set_target_properties(mock_driver hip_calls PROPERTIES POSITION_INDEPENDENT_CODE ON)

stand_in(cuda_mock gpu-mock cuda $<TARGET_OBJECTS:mock_driver>)
stand_in(hip_mock hip-mock amdhip64 $<TARGET_OBJECTS:mock_driver> $<TARGET_OBJECTS:hip_calls>)
stand_in(hiprtc_mock hip-mock hiprtc hip/compiler.c)
stand_in(hiprtc_builtins_mock hip-mock hiprtc-builtins hip/builtins.c)
stand_in(old_hip_mock old-hip-mock amdhip64 hip/old.c)
set_target_properties(cuda_mock PROPERTIES SOVERSION 1)
set_target_properties(hip_mock hiprtc_mock hiprtc_builtins_mock PROPERTIES SOVERSION 7)
set_target_properties(old_hip_mock PROPERTIES SOVERSION 5)
add_dependencies(hip_mock hiprtc_mock hiprtc_builtins_mock)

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

# The same programs on the mock of HIP. The vendor matters little to the vans, so one van stands for
# the others outside "full".
set(hip PSLITE_TEST_VENDOR=hip)
gpu_test(hip.idle suite_gpu_idle gpu ${hip})
gpu_test(hip.sums suite_gpu_sums gpu ${hip})
foreach(name buffers faults processes streams)
  gpu_test(hip.${name}.shm suite_gpu_${name} gpu ${hip} PSLITE_TEST_VAN=shm)
  gpu_test(hip.${name}.tcp suite_gpu_${name} full ${hip} PSLITE_TEST_VAN=tcp)
endforeach()
foreach(test cancel.tcp.plain model.shm.mapped order.shm.plain server.zmq.plain worker.shm.managed)
  string(REPLACE . ";" parts ${test})
  list(POP_FRONT parts name van kind)
  gpu_test(hip.${test} suite_kv_${name} full ${hip} PSLITE_TEST_VAN=${van}
           PSLITE_TEST_MEMORY=${kind} PSLITE_TEST_SLOW=1)
endforeach()

pslite_test_program(suite_gpu_vendors test_vendors.c USES gpu_depot)
target_compile_definitions(suite_gpu_vendors PRIVATE OLD_HIP_MOCK="$<TARGET_FILE:old_hip_mock>")
add_dependencies(suite_gpu_vendors old_hip_mock)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS test_vendors.c)
file(STRINGS test_vendors.c lines REGEX "TEST\\(")
string(REGEX MATCHALL "TEST\\([a-z0-9_]+" names "${lines}")
foreach(name ${names})
  string(REPLACE "TEST(" "" name ${name})
  gpu_test(vendors.${name} "suite_gpu_vendors;${name}" gpu)
endforeach()

pslite_test_program(test_gpu_hip_runtime hip/test_runtime.c)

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
gpu_test(resizing.shm.plain suite_kv_resizing full PSLITE_TEST_VAN=shm PSLITE_TEST_MEMORY=plain)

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
  if(TARGET CUDA::cuda_driver AND TARGET CUDA::nvrtc)
    stand_in(hip_shim hip-shim amdhip64 $<TARGET_OBJECTS:hip_calls>)
    stand_in(hiprtc_shim hip-shim hiprtc hip/compiler.c)
    target_link_libraries(hip_shim PRIVATE CUDA::cuda_driver)
    target_link_libraries(hiprtc_shim PRIVATE CUDA::nvrtc)
    target_compile_definitions(hiprtc_shim PRIVATE USES_NVRTC)
    set_target_properties(hip_shim PROPERTIES SKIP_BUILD_RPATH ON)
  endif()
else()
  message(NOTICE "No CUDA Toolkit: the driver's declarations are not compared with cuda.h.")
endif()
