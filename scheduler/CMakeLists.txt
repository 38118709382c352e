add_executable(pslite-scheduler main.c)
target_link_libraries(pslite-scheduler PRIVATE pslite)
install(TARGETS pslite-scheduler)
