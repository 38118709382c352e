# What the shared suite in kv/ and node/ stands on. It sees only the public headers.
add_library(suite_support STATIC harness.c job.c pattern.c probe.c requests.c store.c)
target_include_directories(suite_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(suite_support PUBLIC pslite_static PkgConfig::CMOCKA)
