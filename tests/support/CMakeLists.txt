# What the shared suite in kv/ and node/ stands on. Its headers need only the public ones.
add_library(suite_support STATIC harness.c job.c pattern.c probe.c requests.c resizing.c store.c)
target_include_directories(suite_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(suite_support PUBLIC pslite_static PkgConfig::CMOCKA PRIVATE pslite_internals)

# GPU memory for tests, and the shared suite run on it.
add_library(suite_gpu STATIC gpu.c)
target_link_libraries(suite_gpu PUBLIC suite_support ${CMAKE_DL_LIBS})
target_compile_definitions(suite_gpu
                           PRIVATE CUDA_MOCK="${PROJECT_BINARY_DIR}/tests/gpu-mock/libcuda.so.1"
                           PUBLIC HIP_MOCK="${PROJECT_BINARY_DIR}/tests/hip-mock/libamdhip64.so")
add_dependencies(suite_gpu cuda_mock hip_mock)

add_library(suite_shadow OBJECT shadow.c)
target_link_libraries(suite_shadow PUBLIC suite_gpu)
foreach(call push pull push_pull get_pulled serve reply take_values)
  target_link_options(suite_shadow INTERFACE LINKER:--wrap=pslite_${call})
endforeach()
