#include "publishing/layout.h"

#include "base/text.h"
#include "publishing/protocol.h"
#include "snapshot/format/checksum.h"

#include <stdlib.h>
#include <string.h>

#define STRIPES_PER_SERVER 8
#define MIN_STRIPE_SIZE (64 * KIB)
#define STRIPE_ALIGNMENT (4 * KIB)
#define MAX_PART_SIZE (16 * KIB)
#define MAX_PIECE_SIZE (8 * MIB) /* large enough for RDMA to pin it for its transfer */

uint64_t layout_home_key(const char *name) {
  return checksum_of(name, strlen(name));
}

size_t layout_stripe_count(const struct shard_map *map) {
  return (size_t)map->shard_count / SHARDS_PER_SERVER * STRIPES_PER_SERVER;
}

/* Consecutive stripes go to different servers, beginning with one that depends on the name. */
void layout_stripe_keys(const struct shard_map *map, uint64_t home_key, uint64_t *keys) {
  size_t server_count = map->shard_count / SHARDS_PER_SERVER;
  uint64_t key = home_key;
  for (size_t missing = layout_stripe_count(map); missing;) {
    size_t server = shard_of_key(++key, map->shard_count) / SHARDS_PER_SERVER;
    size_t stripe = lane_of_key(key, STRIPES_PER_SERVER) * server_count +
                    (server + home_key % server_count) % server_count;
    if (key && !keys[stripe]) {
      keys[stripe] = key;
      missing--;
    }
  }
}

static uint64_t full_stripe_size(uint64_t data_size, size_t stripe_count) {
  return max_size(round_up((data_size + stripe_count - 1) / stripe_count, STRIPE_ALIGNMENT),
                  MIN_STRIPE_SIZE);
}

uint64_t layout_stripe_size(uint64_t data_size, size_t stripe_count, size_t stripe) {
  uint64_t full = full_stripe_size(data_size, stripe_count);
  return min_size(full, data_size - min_size(data_size, stripe * full));
}

pslite_status layout_check(const struct tensor_list *list, size_t stripe_count,
                           struct error *error) {
  if (full_stripe_size(list->data_size, stripe_count) <= MAX_STRIPE_SIZE)
    return PSLITE_OK;
  return FAIL(error, PSLITE_LIMIT,
              "the tensors have %s, but a version must have less than 1 TiB for each server. Add "
              "servers, or use several names",
              size_text(list->data_size).text);
}

/* A tensor's memory, and its offset in the version. */
struct range {
  char *address;
  size_t size;
  uint64_t offset;
};

static int compare_numbers(uint64_t a, uint64_t b) {
  return (a > b) - (a < b);
}

static int compare_memory(const void *a, const void *b) {
  const struct range *first = a, *second = b;
  int order = compare_numbers((uintptr_t)first->address, (uintptr_t)second->address);
  order = order ? order : compare_numbers(first->size, second->size);
  return order ? order : compare_numbers(first->offset, second->offset);
}

static int compare_places(const void *a, const void *b) {
  const struct tensor_piece *first = a, *second = b;
  int order = compare_numbers(first->stripe, second->stripe);
  return order ? order : compare_numbers(first->offset, second->offset);
}

/* Returns the number of pieces, and writes them unless `pieces` is NULL. */
static size_t cut_ranges(const struct range *ranges, size_t count, uint64_t stripe_size,
                         struct tensor_piece *pieces) {
  size_t piece_count = 0;
  for (size_t i = 0; i < count; i++) {
    const struct range *range = &ranges[i];
    if (i + 1 < count && range->address == range[1].address && range->size == range[1].size)
      continue;
    for (size_t done = 0, size; done < range->size; done += size, piece_count++) {
      uint64_t offset = (range->offset + done) % stripe_size;
      size = min_size(min_size(range->size - done, stripe_size - offset), MAX_PIECE_SIZE);
      if (pieces)
        pieces[piece_count] = (struct tensor_piece){.address = range->address + done,
                                                    .size = size,
                                                    .stripe = (range->offset + done) / stripe_size,
                                                    .offset = offset};
    }
  }
  return piece_count;
}

pslite_status layout_cut(const struct tensor_list *list, size_t stripe_count,
                         struct tensor_piece **pieces, size_t *piece_count, struct error *error) {
  uint64_t stripe_size = full_stripe_size(list->data_size, stripe_count);
  if (layout_check(list, stripe_count, error) != PSLITE_OK)
    return PSLITE_LIMIT;
  struct range *ranges = calloc(list->count + 1, sizeof *ranges);
  if (!ranges)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  for (size_t i = 0; i < list->count; i++)
    ranges[i] = (struct range){list->tensors[i].address, list->tensors[i].size, list->offsets[i]};
  qsort(ranges, list->count, sizeof *ranges, compare_memory);
  *pieces = calloc(cut_ranges(ranges, list->count, stripe_size, NULL) + 1, sizeof **pieces);
  if (*pieces) {
    *piece_count = cut_ranges(ranges, list->count, stripe_size, *pieces);
    qsort(*pieces, *piece_count, sizeof **pieces, compare_places);
  }
  free(ranges);
  return *pieces ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
}

static bool can_join(const struct tensor_piece *joined, const struct tensor_piece *next) {
  return (joined->parts || joined->size <= MAX_PART_SIZE) && next->size <= MAX_PART_SIZE &&
         next->stripe == joined->stripe &&
         next->offset <= round_up(joined->offset + joined->size, PIECE_ALIGNMENT) &&
         next->offset + next->size <= joined->offset + MAX_JOINED_SIZE;
}

size_t layout_join(const struct tensor_piece *pieces, size_t count, struct tensor_piece *joined) {
  size_t joined_count = 0;
  for (size_t first = 0, end; first < count; first = end) {
    struct tensor_piece piece = pieces[first];
    for (end = first + 1; end < count && can_join(&piece, &pieces[end]); end++) {
      piece.size = max_size(piece.size, pieces[end].offset + pieces[end].size - piece.offset);
      piece.parts = &pieces[first];
      piece.part_count = end + 1 - first;
    }
    joined[joined_count++] = piece;
  }
  return joined_count;
}

void layout_gather(const struct tensor_piece *piece, char *bytes) {
  memset(bytes, 0, piece->size); /* for the padding */
  for (const struct tensor_piece *part = piece->parts; part < piece->parts + piece->part_count;
       part++)
    memcpy(bytes + (part->offset - piece->offset), part->address, part->size);
}

void layout_scatter(const struct tensor_piece *piece, const char *bytes) {
  for (const struct tensor_piece *part = piece->parts; part < piece->parts + piece->part_count;
       part++)
    memcpy(part->address, bytes + (part->offset - piece->offset), part->size);
}
