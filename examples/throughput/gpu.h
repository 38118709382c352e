/* The first GPU: NVIDIA's through the CUDA driver, or else AMD's through HIP. Both are loaded at
 * run time, so that the program runs without them. Any thread may call. Functions that fail have
 * printed why. */
#ifndef THROUGHPUT_GPU_H
#define THROUGHPUT_GPU_H

#include <stdbool.h>
#include <stddef.h>

/* From the main thread, before the rest. May be repeated. */
bool gpu_open(void);

/* NULL on failure. The memory lasts as long as the process. */
char *gpu_allocate(size_t size);
char *gpu_allocate_pinned(size_t size);

/* Between any two kinds of memory; it has ended on return. */
bool gpu_copy(void *to, const void *from, size_t size);

#endif
