# Makes the libraries of ${objects}. Included by src/CMakeLists.txt.

add_library(pslite SHARED ${objects})
set(version_script ${PROJECT_SOURCE_DIR}/cmake/pslite.map)
set_target_properties(pslite PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS ${version_script})
target_link_options(pslite PRIVATE LINKER:--version-script=${version_script})
# A log's thread may outlive its node, blocked on stderr, so the code must stay mapped.
target_link_options(pslite PRIVATE LINKER:-z,nodelete)
target_link_libraries(pslite INTERFACE pthread) # the C++ headers start threads

# An archive ignores visibility, so internal names such as log_write would clash with a program's
# own. The one that users get holds a single object, in which every hidden symbol is local.
set(joined ${CMAKE_CURRENT_BINARY_DIR}/pslite.o)
set(join_options -r -nostdlib)
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  list(APPEND join_options -flinker-output=nolto-rel)
elseif(CMAKE_C_COMPILER_TARGET)
  list(APPEND join_options --target=${CMAKE_C_COMPILER_TARGET})
endif()
add_custom_command(
  OUTPUT ${joined}
  COMMAND ${CMAKE_C_COMPILER} ${join_options} -o ${joined} -Wl,--whole-archive
          $<TARGET_FILE:pslite_static>
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${joined}
  DEPENDS pslite_static
  COMMENT "Joining the static library's objects"
  VERBATIM)
add_library(pslite_archive STATIC ${joined})
set_target_properties(pslite_archive PROPERTIES OUTPUT_NAME pslite EXPORT_NAME static
                      LINKER_LANGUAGE C)
target_link_libraries(pslite_archive INTERFACE
  "$<INSTALL_INTERFACE:PkgConfig::PSLITE_NEEDS;Threads::Threads;${CMAKE_DL_LIBS};m>")

# The same objects as they are, for tests that call or wrap internal functions.
add_library(pslite_static STATIC ${objects})
set_target_properties(pslite_static PROPERTIES OUTPUT_NAME pslite-internal)

foreach(library pslite pslite_archive pslite_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/ps/fallback>)
  target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:pslite_internals>)
endforeach()
add_library(pslite::pslite ALIAS pslite)
add_library(pslite::static ALIAS pslite_archive)
