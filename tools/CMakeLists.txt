# Each folder is a subcommand of `pslite`. All subcommands share the files in this folder.
file(GLOB shared CONFIGURE_DEPENDS *.c)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.c)
list(TRANSFORM sources REPLACE "^([^/]+)/.*" "X(\\1)" OUTPUT_VARIABLE rows)
list(REMOVE_DUPLICATES rows)
list(JOIN rows " " rows)
file(GENERATE OUTPUT subcommand_list.h CONTENT "#define SUBCOMMAND_LIST(X) ${rows}\n")

# The doctor gets its GPU buffers in the same way as pslite-throughput.
add_executable(pslite_command ${shared} ${sources} ../examples/throughput/gpu.c)
set_target_properties(pslite_command PROPERTIES OUTPUT_NAME pslite)
target_include_directories(pslite_command PRIVATE . ../examples ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(pslite_command PRIVATE pslite PkgConfig::JANSSON util m ${CMAKE_DL_LIBS})
install(TARGETS pslite_command)
