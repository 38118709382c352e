# The wheel: the Python package, with the library's whole installed tree inside it.
cmake_minimum_required(VERSION 3.18)
project(pslite_wheel LANGUAGES C)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "pslite needs the headers of Python 3.11 or later. Install python3-dev "
                      "(Debian, Ubuntu) or python3-devel (Fedora).")
endif()

set(PSLITE_BUILD_PROGRAMS ON CACHE BOOL "")
set(PSLITE_BUILD_EXAMPLES OFF CACHE BOOL "")
set(CMAKE_INSTALL_LIBDIR lib)
add_subdirectory(.. library)

Python_add_library(_core MODULE src/arrays.c src/callback.c src/command.c src/exit.c src/host.c
                   src/memory.c src/module.c src/node.c src/peers.c src/server.c src/ticket.c
                   src/snapshot.c src/table.c src/worker.c)
target_sources(_core PRIVATE src/communicator.c src/inspect.c src/publishing.c src/sealing.c)
find_package(PkgConfig REQUIRED)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET libsodium)
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030b0000)
target_compile_options(_core PRIVATE -Wall -Wextra -Wshadow -Wno-unused-parameter)
target_link_libraries(_core PRIVATE pslite::pslite PkgConfig::SODIUM m)
set_target_properties(_core PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden SUFFIX .abi3.so
                      INSTALL_RPATH $ORIGIN/lib)
install(TARGETS _core DESTINATION .)
