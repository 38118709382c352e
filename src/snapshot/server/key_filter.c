#include "snapshot/server/key_filter.h"

#include <inttypes.h>

static enum file_share share_by_map(const struct key_filter *filter,
                                    const struct file_entry *entry) {
  const struct shard_map *map = filter->map;
  uint32_t first = key_hash_scale(entry->lowest_hash, map->shard_count);
  uint32_t last = key_hash_scale(entry->highest_hash, map->shard_count), owned = 0;
  for (uint32_t shard = first; shard <= last; shard++)
    owned += map->servers[shard] == (uint32_t)filter->rank;
  if (!owned)
    return SHARE_NONE;
  return owned > last - first ? SHARE_ALL : SHARE_SOME;
}

enum file_share key_filter_share(const struct key_filter *filter, const struct file_entry *entry) {
  if (filter->map)
    return share_by_map(filter, entry);
  if (filter->server_count == 1)
    return SHARE_ALL;
  int first = (int)entry->server, last = first;
  if (filter->placement == pslite_place_by_hash) {
    first = (int)key_hash_scale(entry->lowest_hash, (uint32_t)filter->server_count);
    last = (int)key_hash_scale(entry->highest_hash, (uint32_t)filter->server_count);
  } else if (filter->placement == pslite_place_by_range ||
             filter->placement == pslite_place_by_range32) {
    first = filter->placement(NULL, entry->lowest_key, filter->server_count);
    last = filter->placement(NULL, entry->highest_key, filter->server_count);
  } else if (filter->placement) {
    return SHARE_SOME;
  }
  if (filter->rank < first || filter->rank > last)
    return SHARE_NONE;
  return first == last ? SHARE_ALL : SHARE_SOME;
}

static void move_down(const void *column, size_t to, size_t from, size_t size) {
  if (to != from)
    memmove((char *)column + to, (const char *)column + from, size);
}

pslite_status key_filter_apply(const struct key_filter *filter, const struct record_layout *layout,
                               struct records *records, struct error *error) {
  const uint64_t *keys = records->columns[0], *lengths = records->columns[1];
  size_t sizes[MAX_COLUMNS] = {0}, fixed_count = layout_fixed_count(layout);
  for (size_t column = 0; column < layout->count; column++)
    sizes[column] = column_size(&layout->columns[column]);
  size_t kept = 0, kept_size = 0, offset = 0;
  for (size_t i = 0; i < records->count; i++) {
    int server = filter->map ? (int)shard_map_server(filter->map, keys[i])
                             : filter->placement(filter->context, keys[i], filter->server_count);
    if (server < 0 || server >= filter->server_count)
      return FAIL(error, PSLITE_INVALID, "the placement function put key %" PRIu64 " on server %d",
                  keys[i], server);
    size_t size = records->values_size; /* a single value may be only a part */
    if (layout->is_ragged && records->count > 1)
      size = lengths[i] * sizes[fixed_count];
    if (server == filter->rank) {
      for (size_t column = 0; column < fixed_count; column++)
        move_down(records->columns[column], kept * sizes[column], i * sizes[column], sizes[column]);
      if (layout->is_ragged)
        move_down(records->columns[fixed_count], kept_size, offset, size);
      kept++;
      kept_size += size;
    }
    offset += size;
  }
  records->count = kept;
  records->values_size = kept_size;
  return PSLITE_OK;
}
