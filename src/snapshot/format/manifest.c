#include "snapshot/format/manifest.h"

#include "base/text.h"
#include "pslite/snapshot.h"
#include "snapshot/format/checksum.h"

#include <inttypes.h>

#define FORMAT_NAME "pslite snapshot"
#define MAX_MANIFEST_SIZE (64 * MIB)

/* A reader of JSON that keeps numbers as doubles would round a larger one. */
#define MAX_NUMBER (INT64_C(1) << 53)

struct hex_text {
  char text[17];
};

static struct hex_text hex_text(uint64_t number) {
  struct hex_text hex;
  (void)snprintf(hex.text, sizeof hex.text, "%016" PRIx64, number);
  return hex;
}

static bool read_hex(const char *text, uint64_t *number) {
  *number = strtoull(text, NULL, 16);
  return strcmp(text, hex_text(*number).text) == 0;
}

static bool copy_text(char *to, size_t capacity, const char *from) {
  return from && (size_t)snprintf(to, capacity, "%s", from) < capacity;
}

/* json_dumps would allocate with functions that the program may have replaced. */
char *json_to_text(const json_t *json, size_t flags) {
  size_t size = json_dumpb(json, NULL, 0, flags);
  char *text = size ? calloc(size + 1, 1) : NULL;
  if (text && json_dumpb(json, text, size, flags) == size)
    return text;
  free(text);
  return NULL;
}

/* ---- The parts of an item ---- */

json_t *fields_to_json(const struct fields *fields) {
  json_t *object = json_object();
  for (size_t i = 0; i < fields->count; i++)
    if (json_object_set_new(object, fields->all[i].name, json_string(fields->all[i].value)) != 0) {
      json_decref(object);
      return NULL;
    }
  return object;
}

static bool fields_from_json(json_t *object, struct fields *fields) {
  fields->count = 0;
  if (!json_is_object(object) || json_object_size(object) > MAX_FIELDS)
    return false;
  for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
    struct field *field = &fields->all[fields->count++];
    if (!copy_text(field->name, sizeof field->name, json_object_iter_key(at)) ||
        !copy_text(field->value, sizeof field->value,
                   json_string_value(json_object_iter_value(at))))
      return false;
  }
  return true;
}

json_t *layout_to_json(const struct record_layout *layout) {
  json_t *tensors = json_array();
  for (size_t i = 0; i < layout->count; i++) {
    const struct column *column = &layout->columns[i];
    json_t *tensor =
        json_pack("{ss ss sI sb}", "name", column->name, "dtype", column->dtype, "width",
                  (json_int_t)column->width, "ragged", i >= layout_fixed_count(layout));
    if (json_array_append_new(tensors, tensor) != 0) {
      json_decref(tensors);
      return NULL;
    }
  }
  return tensors;
}

static bool layout_from_json(const json_t *tensors, struct record_layout *layout) {
  *layout = (struct record_layout){.count = json_array_size(tensors)};
  for (size_t i = 0; i < min_size(layout->count, MAX_COLUMNS); i++) {
    struct column *column = &layout->columns[i];
    const char *name, *dtype;
    json_int_t width;
    int is_ragged;
    if (layout->is_ragged ||
        json_unpack(json_array_get(tensors, i), "{ss ss sI sb}", "name", &name, "dtype", &dtype,
                    "width", &width, "ragged", &is_ragged) != 0 ||
        !copy_text(column->name, sizeof column->name, name) ||
        !copy_text(column->dtype, sizeof column->dtype, dtype))
      return false;
    column->width = (size_t)width;
    layout->is_ragged = is_ragged;
  }
  return layout_is_valid(layout);
}

json_t *file_entry_to_json(const struct file_entry *entry) {
  return json_pack("{ss sI sI ss sI s[ss] s[II]}", "name", entry->name, "server",
                   (json_int_t)entry->server, "size", (json_int_t)entry->size, "checksum",
                   hex_text(entry->checksum).text, "count", (json_int_t)entry->count, "keys",
                   hex_text(entry->lowest_key).text, hex_text(entry->highest_key).text, "hashes",
                   (json_int_t)entry->lowest_hash, (json_int_t)entry->highest_hash);
}

static bool is_between(json_int_t low, json_int_t number, json_int_t high) {
  return low <= number && number <= high;
}

bool file_entry_from_json(json_t *json, struct file_entry *entry) {
  json_int_t server, size, count, low, high;
  const char *name, *checksum, *lowest_key, *highest_key;
  *entry = (struct file_entry){0};
  if (json_unpack(json, "{ss sI sI ss sI s[ss] s[II]}", "name", &name, "server", &server, "size",
                  &size, "checksum", &checksum, "count", &count, "keys", &lowest_key, &highest_key,
                  "hashes", &low, &high) != 0)
    return false;
  *entry = (struct file_entry){.name = name,
                               .server = (uint32_t)server,
                               .size = (uint64_t)size,
                               .count = (uint64_t)count,
                               .lowest_hash = (uint32_t)low,
                               .highest_hash = (uint32_t)high};
  return is_between(0, server, INT32_MAX) && is_between(0, size, MAX_NUMBER) &&
         is_between(0, count, size) && is_between(0, low, high) && high <= UINT32_MAX &&
         read_hex(checksum, &entry->checksum) && read_hex(lowest_key, &entry->lowest_key) &&
         read_hex(highest_key, &entry->highest_key) && entry->lowest_key <= entry->highest_key;
}

/* ---- Items ---- */

static bool is_one_of(const char *word, const char *const *words) {
  while (*words && strcmp(word, *words) != 0)
    words++;
  return *words;
}

static bool item_from_json(json_t *json, struct item *item) {
  static const char *const kinds[] = {"table", "summing", "handler", NULL};
  static const char *const placements[] = {"hash", "range", "range32", "custom", "any", NULL};
  json_t *declaration, *tensors;
  if (json_unpack(json, "{ss ss ss ss so so so so}", "kind", &item->kind, "name", &item->name,
                  "placement", &item->placement, "saved_at", &item->saved_at, "declaration",
                  &declaration, "tensors", &tensors, "states", &item->states, "files",
                  &item->files) != 0)
    return false;
  char number[24];
  item->app =
      strcmp(item->kind, "table") == 0 ? -1 : (int64_t)(uint32_t)strtoul(item->name, NULL, 10);
  (void)snprintf(number, sizeof number, "%" PRId64, item->app);
  return (item->app < 0 ? is_between(1, (json_int_t)strlen(item->name), 255)
                        : strcmp(item->name, number) == 0) &&
         is_one_of(item->kind, kinds) && is_one_of(item->placement, placements) &&
         text_is_word(item->saved_at, 32) && fields_from_json(declaration, &item->declaration) &&
         layout_from_json(tensors, &item->layout) && json_array_size(item->states) &&
         json_is_array(item->files);
}

void item_at(const json_t *manifest, size_t index, struct item *item) {
  (void)item_from_json(json_array_get(manifest_items(manifest), index), item);
}

struct file_entry item_file(const struct item *item, size_t index) {
  struct file_entry entry;
  (void)file_entry_from_json(json_array_get(item->files, index), &entry);
  return entry;
}

void item_state(const struct item *item, size_t server, struct fields *state) {
  (void)fields_from_json(json_array_get(item->states, server), state);
}

static bool is_table(const json_t *item) {
  const char *kind = json_string_value(json_object_get(item, "kind"));
  return kind && strcmp(kind, "table") == 0;
}

json_t *items_find(const json_t *items, const json_t *item) {
  for (size_t i = 0; i < json_array_size(items); i++) {
    json_t *other = json_array_get(items, i);
    if (json_equal(json_object_get(item, "name"), json_object_get(other, "name")) &&
        is_table(item) == is_table(other))
      return other;
  }
  return NULL;
}

struct item_title item_title(const char *kind, const char *name) {
  struct item_title title;
  if (strcmp(kind, "table") == 0)
    (void)snprintf(title.text, sizeof title.text, "table %s", text_quote(name).text);
  else
    (void)snprintf(title.text, sizeof title.text, "application %s", name);
  return title;
}

/* Returns what is wrong with an item, or NULL. */
static const char *find_fault(json_t *json) {
  struct item item;
  struct fields state;
  if (!item_from_json(json, &item))
    return "a malformed description";
  for (size_t i = 0; i < json_array_size(item.states); i++)
    if (!fields_from_json(json_array_get(item.states, i), &state))
      return "a malformed state";
  for (size_t i = 0; i < json_array_size(item.files); i++) {
    struct file_entry entry;
    if (!file_entry_from_json(json_array_get(item.files, i), &entry) ||
        entry.server >= json_array_size(item.states))
      return "a malformed entry for a file";
    if (!entry.name[0] || !text_is_word(entry.name, NAME_MAX + 1) || strchr(entry.name, '/') ||
        entry.name[0] == '.')
      return "a file whose name is not a plain name in the folder";
  }
  return NULL;
}

static bool check_items(const json_t *items, struct error *error) {
  if (!json_array_size(items)) {
    error_set(error, "it lists no tables or applications");
    return false;
  }
  for (size_t i = 0; i < json_array_size(items); i++) {
    json_t *item = json_array_get(items, i);
    const char *fault = find_fault(item);
    if (fault || items_find(items, item) != item) {
      error_set(error, "item %zu has %s", i, fault ? fault : "the name of an earlier one");
      return false;
    }
  }
  return true;
}

/* ---- The whole manifest ---- */

/* Hashes a canonical form, so that other spacing or another order of members changes nothing. */
static pslite_status hash_items(const json_t *items, struct hex_text *hash, struct error *error) {
  char *text = json_to_text(items, JSON_COMPACT | JSON_SORT_KEYS);
  if (!text)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  *hash = hex_text(checksum_of(text, strlen(text)));
  free(text);
  return PSLITE_OK;
}

static pslite_status check_manifest(const struct file *file, const json_t *manifest,
                                    struct error *error) {
  const char *format = json_string_value(json_object_get(manifest, "format"));
  json_int_t version = json_integer_value(json_object_get(manifest, "version"));
  if (!format || strcmp(format, FORMAT_NAME) != 0)
    return file_refuse(file, error, "is not the manifest of a pslite snapshot");
  if (version > PSLITE_SNAPSHOT_VERSION)
    return file_refuse(file, error,
                       "has version %lld of the format, which is newer than this release's version "
                       "%d. Upgrade pslite",
                       (long long)version, PSLITE_SNAPSHOT_VERSION);
  if (version < 1 || !manifest_checksum(manifest) || !json_is_array(manifest_items(manifest)))
    return file_refuse(file, error, "is damaged: it needs a version, a checksum and items");
  struct hex_text hash;
  pslite_status status = hash_items(manifest_items(manifest), &hash, error);
  if (status != PSLITE_OK)
    return status;
  if (strcmp(hash.text, manifest_checksum(manifest)) != 0)
    return file_refuse(file, error, "is damaged or was edited: its items don't match its checksum");
  if (!check_items(manifest_items(manifest), error))
    return file_refuse(file, error, "is damaged: %s", error->text);
  return PSLITE_OK;
}

static pslite_status parse(const struct file *file, const char *text, json_t **manifest,
                           struct error *error) {
  size_t mark = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
  json_error_t fault;
  *manifest = json_loadb(text + mark, file->size - mark, JSON_REJECT_DUPLICATES, &fault);
  if (!*manifest)
    return file_refuse(file, error, "is damaged, or is not JSON in UTF-8: line %d: %s", fault.line,
                       fault.text);
  return check_manifest(file, *manifest, error);
}

pslite_status manifest_read(const struct folder *folder, json_t **manifest, struct error *error) {
  *manifest = NULL;
  struct file file;
  pslite_status status = file_open(&file, folder, MANIFEST_NAME, error);
  if (status == PSLITE_BAD_SNAPSHOT)
    return FAIL(error, status, "%s, so the folder holds no snapshot", error->text);
  if (status != PSLITE_OK)
    return status;
  char *text = NULL;
  if (file.size > MAX_MANIFEST_SIZE)
    status = file_refuse(&file, error, "is too large to be a manifest");
  else if (!(text = calloc(file.size + 1, 1)))
    status = FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  else if ((status = file_read(&file, text, file.size, 0, error)) == PSLITE_OK)
    status = parse(&file, text, manifest, error);
  free(text);
  file_close(&file);
  if (status != PSLITE_OK) {
    json_decref(*manifest);
    *manifest = NULL;
  }
  return status;
}

pslite_status manifest_create(json_t *items, json_t **manifest, struct error *error) {
  if (!check_items(items, error))
    return FAIL(error, PSLITE_INVALID, "the manifest would be unreadable: %s", error->text);
  struct hex_text hash;
  pslite_status status = hash_items(items, &hash, error);
  if (status != PSLITE_OK)
    return status;
  *manifest = json_pack("{ss si ss sO}", "format", FORMAT_NAME, "version", PSLITE_SNAPSHOT_VERSION,
                        "checksum", hash.text, "items", items);
  return *manifest ? PSLITE_OK
                   : FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
}

pslite_status manifest_write(const json_t *manifest, struct file *file, struct error *error) {
  char *text = json_to_text(manifest, JSON_INDENT(1));
  if (!text)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  size_t size = strlen(text);
  text[size++] = '\n';
  pslite_status status = size > MAX_MANIFEST_SIZE
                             ? FAIL(error, PSLITE_LIMIT, "the snapshot has too many files")
                             : file_write(file, text, size, 0, error);
  free(text);
  return status == PSLITE_OK ? file_sync_and_close(file, error) : status;
}
