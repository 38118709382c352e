/* pslite_check_snapshot: describes and verifies a snapshot without a node. */
#include "base/clock.h"
#include "base/text.h"
#include "pslite/snapshot.h"
#include "snapshot/format/tensor_reader.h"

struct check {
  struct folder folder;
  json_t *manifest;
  void (*describe)(void *context, const pslite_snapshot_item *item);
  pslite_progress progress;
  void *context;
  uint64_t done, total;
  int64_t reported_at;
};

static void describe_item(struct check *check, const struct item *item) {
  char raw[sizeof item->declaration] = "", declaration[sizeof raw], name[1024];
  for (size_t i = 0; i < item->declaration.count; i++)
    text_append(raw, sizeof raw, "%s%s=%s", i ? " " : "", item->declaration.all[i].name,
                item->declaration.all[i].value);
  text_escape(declaration, sizeof declaration, raw, strlen(raw));
  text_escape(name, sizeof name, item->name, strlen(item->name));
  struct layout_text tensors = layout_text(&item->layout);
  pslite_snapshot_item described = {
      .version = (int)json_integer_value(json_object_get(check->manifest, "version")),
      .kind = item->kind,
      .name = name,
      .declaration = declaration,
      .tensors = tensors.text,
      .placement = item->placement,
      .saved_at = item->saved_at,
      .server_count = (int)json_array_size(item->states),
      .file_count = json_array_size(item->files)};
  for (size_t i = 0; i < described.file_count; i++) {
    struct file_entry entry = item_file(item, i);
    described.key_count += entry.count;
    described.size += entry.size;
  }
  check->total += described.size;
  if (check->describe)
    check->describe(check->context, &described);
}

static pslite_status count_piece(void *context, struct records *records, size_t read_size,
                                 struct error *error) {
  struct check *check = context;
  (void)records;
  (void)error;
  check->done += read_size;
  if (check->progress &&
      (check->done == check->total || clock_now() - check->reported_at >= SECOND / 10)) {
    check->reported_at = clock_now();
    check->progress(check->context, check->done, check->total);
  }
  return PSLITE_OK;
}

static pslite_status check_items(struct check *check, struct error *error) {
  size_t count = json_array_size(manifest_items(check->manifest));
  struct item item;
  for (size_t i = 0; i < count; i++) {
    item_at(check->manifest, i, &item);
    describe_item(check, &item);
  }
  struct record_visitor visitor = {count_piece, check, .splits_values = true};
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < count; i++) {
    item_at(check->manifest, i, &item);
    for (size_t j = 0; j < json_array_size(item.files) && status == PSLITE_OK; j++) {
      struct file_entry entry = item_file(&item, j);
      status = tensor_file_read(&check->folder, &entry, &item.layout, &visitor, error);
    }
  }
  return status;
}

pslite_status pslite_check_snapshot(const char *path,
                                    void (*describe)(void *context,
                                                     const pslite_snapshot_item *item),
                                    pslite_progress progress, void *context) {
  struct error *error = &thread_error;
  struct check check = {.describe = describe, .progress = progress, .context = context};
  char resolved[PATH_MAX];
  pslite_status status = folder_resolve(path, resolved, error);
  if (status == PSLITE_OK)
    status = folder_open(&check.folder, resolved, FOLDER_READ, error);
  if (status == PSLITE_OK)
    status = manifest_read(&check.folder, &check.manifest, error);
  if (status == PSLITE_OK)
    status = check_items(&check, error);
  json_decref(check.manifest);
  folder_close(&check.folder);
  return status;
}
