#include "publishing/server_records.h"

struct record_layout published_record_layout(void) {
  return (struct record_layout){4,
                                {{"keys", "U64", 0},
                                 {"lengths", "I64", 0},
                                 {"heads", "U64", sizeof(struct record_head) / sizeof(uint64_t)},
                                 {"bytes", "U8", 0}},
                                true};
}

struct record_target published_begin_change(struct keeper *keeper, struct source *source) {
  return keeper_begin_change(keeper, source)
             ? (struct record_target){.source = source, .keeper = keeper}
             : (struct record_target){0};
}

void published_record_send(const struct record_target *target, struct published_record record) {
  if (!target->source)
    return;
  uint64_t length = record.size;
  struct records records = {
      .count = 1,
      .columns = {&record.key, &length, &record.head, record.size ? record.bytes : ""},
      .values_size = record.size};
  struct source_change change = {.lane = lane_of_key(record.key, target->source->part_count),
                                 .records = &records};
  if (target->sinks)
    target->sinks[change.lane]->put(target->sinks[change.lane], &records);
  else
    keeper_commit(target->keeper, target->source, &change, (struct change_id){0}, NULL);
}

struct published_record published_record_at(const struct records *records, size_t index,
                                            size_t *offset) {
  const uint64_t *keys = records->columns[0], *lengths = records->columns[1];
  struct published_record record = {.key = keys[index],
                                    .bytes = (const char *)records->columns[3] + *offset,
                                    .size = lengths[index]};
  memcpy(&record.head, (const char *)records->columns[2] + index * sizeof record.head,
         sizeof record.head);
  *offset += record.size;
  return record;
}
