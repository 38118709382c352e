add_library(base_fixture OBJECT fixture.c)
target_include_directories(base_fixture PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(base_fixture PUBLIC pslite_internals PkgConfig::CMOCKA)

foreach(name containers copy_threads text error log thread sized)
  pslite_unit_test(${name} USES base_fixture)
endforeach()

add_library(base_plugin MODULE plugin.c)
target_link_libraries(base_plugin PRIVATE pslite_static pslite_internals)
set_target_properties(base_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(test_base_error PRIVATE PLUGIN_PATH="$<TARGET_FILE:base_plugin>")
add_dependencies(test_base_error base_plugin)
