/* A snapshot's manifest, which lists its items and their files. An item is one table or one
 * application. docs/snapshots.md defines the format.
 *
 * A manifest stays in its JSON form. It is checked whole when it is read and before it is written,
 * so item_at and item_file can't fail. What they return points into the JSON. */
#ifndef PSLITE_SNAPSHOT_FORMAT_MANIFEST_H
#define PSLITE_SNAPSHOT_FORMAT_MANIFEST_H

#include "snapshot/format/fields.h"
#include "snapshot/format/folder.h"
#include "snapshot/format/records.h"

#include <jansson.h>

#define MANIFEST_NAME "manifest.json"

struct file_entry {
  const char *name;
  uint32_t server; /* the rank that wrote it */
  uint64_t size, checksum, count;
  /* The bounds of its keys, and of their shard_hash. A load skips a file that can't have its keys.
   */
  uint64_t lowest_key, highest_key;
  uint32_t lowest_hash, highest_hash;
};

struct item {
  const char *kind, *name, *placement, *saved_at;
  int64_t app; /* -1 for a table */
  struct fields declaration;
  struct record_layout layout;
  json_t *states; /* one for each server */
  json_t *files;
};

pslite_status manifest_read(const struct folder *folder, json_t **manifest, struct error *error);

/* Makes a checked manifest of an array of items. */
pslite_status manifest_create(json_t *items, json_t **manifest, struct error *error);

/* Writes the manifest to an empty file, and closes the file. */
pslite_status manifest_write(const json_t *manifest, struct file *file, struct error *error);

static inline json_t *manifest_items(const json_t *manifest) {
  return json_object_get(manifest, "items");
}

static inline const char *manifest_checksum(const json_t *manifest) {
  return json_string_value(json_object_get(manifest, "checksum"));
}

void item_at(const json_t *manifest, size_t index, struct item *item);
struct file_entry item_file(const struct item *item, size_t index);
void item_state(const struct item *item, size_t server, struct fields *state);

/* Returns the element of `items` for the same table or application as `item`, or NULL. */
json_t *items_find(const json_t *items, const json_t *item);

/* `table "items"` or `application 0`. */
struct item_title {
  char text[304];
};
struct item_title item_title(const char *kind, const char *name);

/* ---- Parts of a manifest. A function that returns JSON returns NULL when out of memory. ---- */

json_t *fields_to_json(const struct fields *fields);
json_t *layout_to_json(const struct record_layout *layout);
json_t *file_entry_to_json(const struct file_entry *entry);
bool file_entry_from_json(json_t *json, struct file_entry *entry);

/* Returns the JSON as text, or NULL. The caller frees it with free(). */
char *json_to_text(const json_t *json, size_t flags);

#endif
