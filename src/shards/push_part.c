#include "shards/push_part.h"

#include "cluster/shard_map.h"

#include <string.h>

static bool selects(const struct push_filter *filter, size_t index) {
  uint32_t shard = shard_of_key(filter->push->keys[index], filter->shard_count);
  return bits_have(filter->bits, shard) != filter->inverts;
}

struct passed_push push_part_measure(const struct push_filter *filter) {
  const struct passed_push *push = filter->push;
  struct passed_push part = {0};
  for (size_t i = 0; i < push->key_count; i++) {
    bool is_selected = selects(filter, i);
    part.key_count += is_selected;
    part.values_size += is_selected && push->lengths ? push->lengths[i] : 0;
  }
  if (!push->lengths && part.key_count)
    part.values_size = part.key_count * (push->values_size / push->key_count);
  return part;
}

static size_t index_size(const struct passed_push *part) {
  return round_up(2 * part->key_count * sizeof(uint64_t), CACHE_LINE);
}

size_t push_part_size(const struct passed_push *part) {
  return index_size(part) + part->values_size;
}

void push_part_gather(const struct push_filter *filter, const struct buffer *buffer,
                      struct passed_push *part) {
  const struct passed_push *push = filter->push;
  uint64_t *keys = (uint64_t *)(void *)buffer->address, *lengths = keys + part->key_count;
  char *values = buffer->address + index_size(part);
  *part = (struct passed_push){
      keys,          push->lengths ? lengths : NULL, part->key_count, values, part->values_size,
      buffer->region};
  size_t each = push->values_size / max_size(push->key_count, 1), offset = 0;
  for (size_t i = 0; i < push->key_count; i++) {
    size_t length = push->lengths ? push->lengths[i] : each;
    if (selects(filter, i)) {
      *keys++ = push->keys[i];
      *lengths++ = length;
      if (length)
        values = (char *)memcpy(values, (const char *)push->values + offset, length) + length;
    }
    offset += length;
  }
}
