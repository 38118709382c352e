foreach(name settings settings_inherited settings_token settings_launch)
  pslite_unit_test(${name} USES base_fixture)
endforeach()
target_link_options(test_config_settings_token PRIVATE -Wl,--wrap=link -Wl,--wrap=open)

set(page ${PROJECT_SOURCE_DIR}/docs/settings.md)
pslite_test_program(settings_page settings_page.c)
add_custom_target(settings-page COMMAND settings_page write ${page})
add_test(NAME config.settings_page COMMAND settings_page check ${page})
set_tests_properties(config.settings_page PROPERTIES TIMEOUT 120)

pslite_fuzz_program(fuzz_settings fuzz_settings.c)
