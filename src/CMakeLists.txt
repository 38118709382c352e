# The shared and static libraries are made of every C file in the folders below.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET libzmq>=4.3)
pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson>=2.11)
pkg_check_modules(XXHASH REQUIRED libxxhash>=0.8) # only its header is used
find_program(PROTOC_C protoc-c REQUIRED)

add_library(pslite_internals INTERFACE)
target_include_directories(pslite_internals INTERFACE ${PROJECT_SOURCE_DIR}/include
                           ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(pslite_internals INTERFACE PkgConfig::ZMQ PkgConfig::PROTOBUF_C
                      PkgConfig::SODIUM PkgConfig::JANSSON Threads::Threads ${CMAKE_DL_LIBS} m)
target_include_directories(pslite_internals SYSTEM INTERFACE ${XXHASH_INCLUDE_DIRS})

# A small request passes through many files, and gains about a sixth from inlining across them. The
# tests wrap internal functions, so their build goes without.
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_BUILD_TYPE MATCHES "^Rel" AND NOT PSLITE_BUILD_TESTS
   AND NOT DEFINED CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION LANGUAGES C)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
if(PSLITE_HAVE_RDMA)
  list(FILTER sources EXCLUDE REGEX "^van/verbs/absent/")
else()
  list(FILTER sources EXCLUDE REGEX "^van/verbs/[^/]*$")
endif()
if(PSLITE_HAVE_FABRIC)
  list(FILTER sources EXCLUDE REGEX "^van/fabric/absent/")
  target_include_directories(pslite_internals SYSTEM INTERFACE ${PSLITE_FABRIC_INCLUDE_DIR})
else()
  list(FILTER sources EXCLUDE REGEX "^van/fabric/[^/]*$")
endif()

if(PSLITE_HAVE_HWLOC)
  set_source_files_properties(topology/layout.c PROPERTIES COMPILE_DEFINITIONS PSLITE_HAVE_HWLOC)
endif()

# The path of a small request gains a further twelfth if GCC may inline larger functions there.
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  set(request_path ${sources})
  set(request_files kv/worker kv/request kv/server kv/split node/ticket "van/(shm|tcp)/(send|receive)"
                    "transport/(loop|link|message|client|server)/")
  list(JOIN request_files "|" request_pattern)
  list(FILTER request_path INCLUDE REGEX "^(${request_pattern})")
  set(inline_limits max-inline-insns-auto=120 max-inline-insns-single=200 inline-unit-growth=100
                    large-stack-frame=8192 large-function-growth=400)
  list(TRANSFORM inline_limits PREPEND --param=)
  set_source_files_properties(${request_path} PROPERTIES COMPILE_OPTIONS "${inline_limits}")
endif()

# The rows of embedding tables must have the same bits on every processor.
set_source_files_properties(embedding/row_math.c PROPERTIES COMPILE_OPTIONS
                            "-O3;-ffp-contract=off;-fno-math-errno")

include(CheckCCompilerFlag)
check_c_compiler_flag(-mavx2 PSLITE_COMPILES_AVX2)
if(PSLITE_COMPILES_AVX2)
  set_source_files_properties(snapshot/format/checksum_avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/control/protocol/control.pb-c)
add_custom_command(
  OUTPUT ${generated}.c ${generated}.h
  COMMAND ${PROTOC_C} --c_out=${CMAKE_CURRENT_BINARY_DIR} control/protocol/control.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS control/protocol/control.proto)

add_library(pslite_objects OBJECT ${sources} ${generated}.c)
target_link_libraries(pslite_objects PUBLIC pslite_internals)
set(objects $<TARGET_OBJECTS:pslite_objects>)

include(${PROJECT_SOURCE_DIR}/cmake/libraries.cmake)
