foreach(name text error log thread sized net hosts settings settings_inherited settings_token
             settings_launch)
  pslite_test_program(test_base_${name} test_${name}.c fixture.c USES pslite_base)
  add_test(NAME base.${name} COMMAND test_base_${name})
  set_tests_properties(base.${name} PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
endforeach()
target_link_options(test_base_hosts PRIVATE -Wl,--wrap=getaddrinfo -Wl,--wrap=freeaddrinfo)
target_link_options(test_base_settings_token PRIVATE -Wl,--wrap=link -Wl,--wrap=open)

add_library(base_plugin MODULE plugin.c)
target_link_libraries(base_plugin PRIVATE pslite_base)
set_target_properties(base_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(test_base_error PRIVATE PLUGIN_PATH="$<TARGET_FILE:base_plugin>")
add_dependencies(test_base_error base_plugin)

set(page ${PROJECT_SOURCE_DIR}/docs/settings.md)
pslite_test_program(settings_page settings_page.c USES pslite_base)
add_custom_target(settings-page COMMAND settings_page write ${page})
add_test(NAME base.settings_page COMMAND settings_page check ${page})
set_tests_properties(base.settings_page PROPERTIES TIMEOUT 120)

pslite_fuzz_program(fuzz_settings fuzz_settings.c USES pslite_base)
