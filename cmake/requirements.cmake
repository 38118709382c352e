# Names all that the build needs and lacks in one message, where each search would stop at its own.
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(ZMQ QUIET libzmq>=4.3)
  pkg_check_modules(PROTOBUF_C QUIET libprotobuf-c)
  pkg_check_modules(SODIUM QUIET libsodium)
  pkg_check_modules(JANSSON QUIET jansson>=2.11)
  pkg_check_modules(XXHASH QUIET libxxhash>=0.8)
endif()
find_program(PROTOC_C protoc-c)

set(results PKG_CONFIG_FOUND ZMQ_FOUND PROTOBUF_C_FOUND PROTOC_C SODIUM_FOUND JANSSON_FOUND
            XXHASH_FOUND)
set(packages pkg-config libzmq3-dev libprotobuf-c-dev protobuf-c-compiler libsodium-dev
             libjansson-dev libxxhash-dev)
set(lacking "")
foreach(result package IN ZIP_LISTS results packages)
  if(NOT ${result})
    string(APPEND lacking " ${package}")
  endif()
endforeach()
if(lacking)
  message(FATAL_ERROR "pslite needs pkg-config, ZeroMQ 4.3, protobuf-c with its compiler, "
                      "libsodium, Jansson 2.11 and xxHash 0.8. On Debian and Ubuntu, what is "
                      "missing here comes with:\n"
                      "  apt-get install${lacking}")
endif()
