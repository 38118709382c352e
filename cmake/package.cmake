# `cpack` makes one Debian package of all that `cmake --install` gives.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The pslite project" CACHE STRING "The Debian package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "${PROJECT_DESCRIPTION}")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "The shared and static libraries, their C and C++ headers, and the programs.")
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_IGNORE_FILES /[.]git/ /build/)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY >=)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
# What the static library needs.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libzmq3-dev, libprotobuf-c-dev, libsodium-dev, libjansson-dev")
if(PSLITE_HAVE_FABRIC)
  string(APPEND CPACK_DEBIAN_PACKAGE_SUGGESTS ", libfabric1")
endif()
if(PSLITE_HAVE_RDMA)
  # Loaded at run time, so dpkg-shlibdeps can't see them.
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, librdmacm1, ibverbs-providers, libhwloc15")
endif()
include(CPack)
