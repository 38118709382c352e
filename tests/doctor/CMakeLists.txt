pslite_test_program(test_doctor_host test_host.c)
pslite_test_program(test_doctor_odd test_odd.c ${PROJECT_SOURCE_DIR}/tools/doctor/odd.c
                    ${PROJECT_SOURCE_DIR}/tools/doctor/measure.c)
target_include_directories(test_doctor_odd BEFORE PRIVATE ${PROJECT_SOURCE_DIR}/tools)

foreach(name host odd)
  add_test(NAME doctor.${name} COMMAND test_doctor_${name})
  set_tests_properties(doctor.${name} PROPERTIES TIMEOUT 120)
endforeach()
