# Sets PSLITE_HAVE_HWLOC. The library needs only hwloc's headers: libhwloc loads at run time.
set(PSLITE_HWLOC AUTO CACHE STRING "Use hwloc: ON, OFF, or AUTO (where hwloc 2 is found)")
if(PSLITE_HWLOC)
  include(CheckCSourceCompiles)
  check_c_source_compiles("
    #include <hwloc.h>
    _Static_assert(HWLOC_API_VERSION >= 0x20100 && HWLOC_API_VERSION < 0x30000, \"hwloc 2\");
    int main(void) { return 0; }" PSLITE_HAVE_HWLOC)
  if(NOT PSLITE_HAVE_HWLOC)
    unset(PSLITE_HAVE_HWLOC CACHE) # so that the next run looks again
    set(advice "install the headers of hwloc 2 (on Debian and Ubuntu, libhwloc-dev)")
    if(NOT PSLITE_HWLOC STREQUAL AUTO)
      message(FATAL_ERROR "PSLITE_HWLOC is ${PSLITE_HWLOC}: ${advice}")
    endif()
    message(NOTICE "pslite: nodes will not know which network adapter is nearest. To have that, "
                   "${advice}.")
  endif()
else()
  unset(PSLITE_HAVE_HWLOC CACHE)
endif()
