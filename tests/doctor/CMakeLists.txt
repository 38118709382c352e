pslite_test_program(test_doctor_host test_host.c)
add_test(NAME doctor.host COMMAND test_doctor_host)
set_tests_properties(doctor.host PROPERTIES TIMEOUT 120)
