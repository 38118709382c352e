/* Is linked into every program that is built with AddressSanitizer.
 *
 * The sanitizers of GCC 12 guess the size of a loaded library's thread-local block from the bytes
 * before it, whenever the block starts 16 bytes into a page. The guess is wrong with glibc 2.25 and
 * later, and the search for leaks then crashes. Without that guess, the search still finds the
 * block, because the dynamic linker has allocated it. */

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__attribute__((visibility("default"))) const char *__asan_default_options(void);

const char *__asan_default_options(void) {
  return "intercept_tls_get_addr=0";
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
