# tests/ mirrors src/. Each folder's CMakeLists.txt declares its own tests.
find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# pslite_test_program(NAME SOURCES... [USES targets...]): a cmocka program that sees the library's
# internal headers. It links the named targets, by default the whole library.
function(pslite_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" USES)
  if(NOT arg_USES)
    set(arg_USES pslite_static)
  endif()
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_USES} pslite_internals PkgConfig::CMOCKA m)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endfunction()

# pslite_unit_test(NAME [USES targets...]): builds test_NAME.c as test_FOLDER_NAME, with the library
# and the named targets, and registers it as the test FOLDER.NAME.
function(pslite_unit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" USES)
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  pslite_test_program(test_${folder}_${name} test_${name}.c USES ${arg_USES} pslite_static)
  add_test(NAME ${folder}.${name} COMMAND test_${folder}_${name})
  set_tests_properties(${folder}.${name} PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
endfunction()

# pslite_fuzz_program(fuzz_NAME SOURCES... [USES targets...]): a libFuzzer program, declared only
# under PSLITE_FUZZ. The target `fuzzers` builds them all.
add_custom_target(fuzzers)
function(pslite_fuzz_program name)
  if(PSLITE_FUZZ)
    pslite_test_program(${name} ${ARGN})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers ${name})
  endif()
endfunction()

add_test(NAME structure COMMAND ${PROJECT_SOURCE_DIR}/scripts/check_structure.py ${PROJECT_BINARY_DIR})

pslite_add_subfolders()
