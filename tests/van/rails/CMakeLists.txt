add_library(rails_rig OBJECT flaky_van.c rig.c)
target_include_directories(rails_rig PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(rails_rig PUBLIC pslite_internals PkgConfig::CMOCKA)
target_link_options(rails_rig INTERFACE LINKER:--wrap=clock_gettime LINKER:--wrap=log_write)

pslite_unit_test(links USES rails_rig)
pslite_unit_test(choice)
target_link_options(test_rails_choice PRIVATE LINKER:--wrap=memory_pin_room)
