set(parts van_harness pslite_static)
pslite_test_program(test_shm_peers test_shm_peers.c mock_peer.c USES ${parts})
pslite_test_program(test_shm_links test_shm_links.c USES ${parts})
target_link_options(test_shm_links PRIVATE -Wl,--wrap=sendmsg)

foreach(name shm_peers shm_links)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()
