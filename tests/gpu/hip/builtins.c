/* A mock of libhiprtc-builtins.so. A test may set the size to 0, as a broken build of ROCm has it.
 */
// NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*): ROCm's name
__attribute__((visibility("default"))) unsigned __hipRTC_header_size = 1;
