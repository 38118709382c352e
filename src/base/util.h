/* Constants, macros and arithmetic helpers that every folder uses. */
#ifndef PSLITE_BASE_UTIL_H
#define PSLITE_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define CACHE_LINE 64

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member)                                                        \
  ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define COLD __attribute__((cold))            /* the paths that call the function are rare */
#define OUT_OF_LINE __attribute__((noinline)) /* so that a short caller saves no registers */
#define PRINTF_LIKE(format_index, first) __attribute__((format(printf, format_index, first)))

static inline size_t min_size(size_t a, size_t b) {
  return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b) {
  return a > b ? a : b;
}

/* For both functions, `unit` must be a power of two. */
static inline size_t round_down(size_t size, size_t unit) {
  return size & ~(unit - 1);
}

static inline size_t round_up(size_t size, size_t unit) {
  return round_down(size + unit - 1, unit);
}

static inline void cpu_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

#endif
