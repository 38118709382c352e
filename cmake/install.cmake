# Installs the headers, the libraries and the files that find them. Every path in those files is
# relative, so an installed tree works wherever it is put. Programs install themselves.
include(CMakePackageConfigHelpers)

install(DIRECTORY include/ TYPE INCLUDE)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pslite)
set(includes ${CMAKE_INSTALL_INCLUDEDIR} ${CMAKE_INSTALL_INCLUDEDIR}/ps/fallback)
install(TARGETS pslite EXPORT pslite-shared INCLUDES DESTINATION ${includes})
install(TARGETS pslite_archive EXPORT pslite-static INCLUDES DESTINATION ${includes})
install(EXPORT pslite-shared NAMESPACE pslite:: DESTINATION ${package_folder})
install(EXPORT pslite-static NAMESPACE pslite:: DESTINATION ${package_folder})

configure_package_config_file(cmake/pslite-config.cmake.in pslite-config.cmake
                              INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(pslite-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/pslite-config.cmake
              ${PROJECT_BINARY_DIR}/pslite-config-version.cmake DESTINATION ${package_folder})

set(pkgconfig_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH includes_from_pkgconfig ${pkgconfig_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH prefix_from_pkgconfig ${pkgconfig_folder} ${CMAKE_INSTALL_PREFIX})
# Not Requires.private, which would make users of the shared library install these packages' headers.
string(JOIN " " private_libraries ${ZMQ_LDFLAGS} ${PROTOBUF_C_LDFLAGS} ${SODIUM_LDFLAGS}
       ${JANSSON_LDFLAGS})
configure_file(cmake/pslite.pc.in pslite.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/pslite.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
