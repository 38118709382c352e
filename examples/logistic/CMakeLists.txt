add_executable(logistic libsvm.c main.c)
target_link_libraries(logistic PRIVATE pslite m)
