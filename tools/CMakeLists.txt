add_executable(pslite_command main.c run/descendants.c run/keeper.c run/launch.c run/options.c
                              run/relay.c run/run.c)
set_target_properties(pslite_command PROPERTIES OUTPUT_NAME pslite)
target_include_directories(pslite_command PRIVATE .)
target_link_libraries(pslite_command PRIVATE pslite util)
install(TARGETS pslite_command)
