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

pslite_add_subfolders()
