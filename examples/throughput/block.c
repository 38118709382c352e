/* The kinds of memory that values can lie in. */
#include "throughput/throughput.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool no_room(double size) {
  fprintf(stderr,
          "pslite-throughput: this host has no room for %.1f GiB of values: lower --size or "
          "--inflight\n",
          size / 0x1p30);
  return false;
}

bool block_open(struct block *block, pslite_node *node, const struct work *work, size_t count,
                enum memory memory) {
  double wanted = (double)work->stride * (double)count;
  if (wanted > (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE))
    return no_room(wanted);
  size_t size = work->stride * count;
  void *bytes;
  if (work->buffers == BUFFERS_LIBRARY) {
    if (!succeeded(pslite_alloc(node, size, &bytes)))
      return false;
  } else {
    bytes = block->from_heap = aligned_alloc(CACHE_LINE, size);
    if (!bytes)
      return no_room(wanted);
  }
  block->bytes = memset(bytes, 0, size);
  if (memory == MEMORY_CUDA)
    return gpu_open() && (block->on_gpu = gpu_allocate(size)) && block_upload(block, bytes, size);
  return work->buffers != BUFFERS_REGISTERED || succeeded(pslite_register(node, bytes, size));
}

bool block_upload(const struct block *block, void *bytes, size_t size) {
  return !block->on_gpu || gpu_copy(block_twin(block, bytes), bytes, size);
}

bool block_download(const struct block *block, void *bytes, size_t size) {
  return !block->on_gpu || gpu_copy(bytes, block_twin(block, bytes), size);
}
