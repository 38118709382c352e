pslite_fuzz_program(fuzz_wire fuzz_wire.c loop.c)
if(TARGET fuzz_wire)
  target_link_options(fuzz_wire PRIVATE LINKER:--wrap=lane_start_thread)
endif()
