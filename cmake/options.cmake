# The build's options, and the compiler flags that follow from them.
string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" top_level)
option(PSLITE_BUILD_PROGRAMS "Build pslite and pslite-scheduler" ${top_level})
option(PSLITE_BUILD_EXAMPLES "With the programs, build the examples and the benchmarks" ON)
option(PSLITE_BUILD_TESTS "Build the tests (needs cmocka)" OFF)
option(PSLITE_WERROR "Treat warnings as errors" OFF)
option(PSLITE_FUZZ "Instrument for libFuzzer and build the fuzz_* targets (needs clang)" OFF)
set(PSLITE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(top_level AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Installed programs find the library from their own place, under any prefix.
if(NOT DEFINED CMAKE_INSTALL_RPATH)
  file(RELATIVE_PATH libraries_from_programs ${CMAKE_INSTALL_FULL_BINDIR}
       ${CMAKE_INSTALL_FULL_LIBDIR})
  set(CMAKE_INSTALL_RPATH "$ORIGIN/${libraries_from_programs}")
endif()

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wformat=2 -Wno-format-truncation -Wvla
                    $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes>
                    $<$<COMPILE_LANGUAGE:C>:-Wmissing-prototypes>
                    $<$<C_COMPILER_ID:Clang>:-Wno-unknown-warning-option>)
if(PSLITE_WERROR)
  add_compile_options(-Werror)
endif()
if(PSLITE_SANITIZE)
  add_compile_options(-fsanitize=${PSLITE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${PSLITE_SANITIZE})
  if(PSLITE_SANITIZE MATCHES address)
    add_library(sanitizer_options OBJECT ${CMAKE_CURRENT_LIST_DIR}/sanitizer_options.c)
    set(is_program $<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>)
    link_libraries($<BUILD_INTERFACE:$<${is_program}:$<TARGET_OBJECTS:sanitizer_options>>>)
  endif()
  # Optimising instrumented C++ would take several times as long as all its tests.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0> $<$<COMPILE_LANGUAGE:CXX>:-g1>)
endif()
if(PSLITE_FUZZ)
  if(NOT CMAKE_C_COMPILER_ID MATCHES Clang)
    message(FATAL_ERROR "PSLITE_FUZZ needs clang: configure with -DCMAKE_C_COMPILER=clang")
  endif()
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

# Adds each folder below the current one that has a CMakeLists.txt.
function(pslite_add_subfolders)
  file(GLOB_RECURSE lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
  list(REMOVE_ITEM lists CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
