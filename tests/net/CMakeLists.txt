foreach(name net hosts affinity)
  pslite_unit_test(${name} USES base_fixture)
endforeach()
target_link_options(test_net_hosts PRIVATE -Wl,--wrap=getaddrinfo -Wl,--wrap=freeaddrinfo)
