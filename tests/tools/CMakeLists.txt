set(tools ${PROJECT_SOURCE_DIR}/tools)
pslite_test_program(test_tools_outliers test_outliers.c ${tools}/doctor/outliers.c
                    ${tools}/doctor/median.c USES pslite_internals)
target_include_directories(test_tools_outliers BEFORE PRIVATE ${tools})
add_test(NAME tools.outliers COMMAND test_tools_outliers)
set_tests_properties(tools.outliers PROPERTIES TIMEOUT 120)
