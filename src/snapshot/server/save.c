#include "snapshot/server/save.h"

#include "base/text.h"
#include "snapshot/server/file_sinks.h"
#include "snapshot/server/sources.h"

struct export {
  struct list entry;
  struct source *source;
  bool is_open;
  struct fields state;
  struct sink *sinks[];
};

static pslite_status name_source(const struct source *source, pslite_status status,
                                 struct error *error) {
  return status == PSLITE_OK
             ? status
             : FAIL(error, status, "%s: %s",
                    item_title(source_kind_name(source), source->name).text, error->text);
}

static pslite_status open_folder(struct save *save, const struct work *work, struct error *error) {
  pslite_status status = folder_open(&save->folder, work->path, FOLDER_WRITE, error);
  if (status == PSLITE_OK && !file_exists(&save->folder, commit_draft_name(work).text))
    status = FAIL(error, PSLITE_SYSTEM, "its folder of that name is not the one that server %d has",
                  first_owner(work->map));
  if (status != PSLITE_OK)
    error_set(error, "%s.\n  All servers must share the folder's file system", error->text);
  return status;
}

static pslite_status await_sources(struct work *work, struct error *error) {
  const struct subject *subject = &work->subject;
  struct source *source;
  if (subject_is_everything(subject))
    return sources_check_all(work, error);
  if (subject->app >= 0)
    return sources_find_app(work, (uint32_t)subject->app, true, &source, error);
  if (!sources_find(work->node, subject->table, -1))
    return FAIL(error, PSLITE_INVALID, "it has no %s", item_title("table", subject->table).text);
  return PSLITE_OK;
}

static pslite_status begin_export(struct save *save, struct work *work, struct source *source,
                                  struct error *error) {
  struct export *export = calloc(1, sizeof *export + source->part_count * sizeof(struct sink *));
  if (!export)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  list_append(save->exports.next, &export->entry); /* at the front, so that the oldest is first */
  export->source = source;
  for (unsigned i = 0; i < source->part_count; i++)
    if (!(export->sinks[i] = file_sinks_add(save->sinks, source)))
      return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  export->is_open = true;
  pslite_status status;
  do {
    export->state.count = 0;
    status = source->ops->begin_export(source, &work->shards, export->sinks, &export->state, error);
  } while (status == PSLITE_PENDING && (status = work_pause(work, error)) == PSLITE_OK);
  return name_source(source, status, error);
}

pslite_status save_take_turn(struct save *save, struct work *work, struct error *error) {
  pslite_status status = await_sources(work, error);
  if (status == PSLITE_OK)
    status = sources_take_turn(work, error);
  save->has_turn = status == PSLITE_OK;
  return status;
}

pslite_status save_begin(struct save *save, struct work *work, const struct commit *commit,
                         struct error *error) {
  list_init(&save->exports);
  pslite_status status = open_folder(save, work, error);
  if (status == PSLITE_OK)
    status = commit_check_sources(commit, work, error);
  if (status == PSLITE_OK)
    status = file_sinks_create(work, &save->folder, &save->sinks, error);
  for (struct source *source = sources_first(work->node); source && status == PSLITE_OK;
       source = source->next)
    if (source->kind != SOURCE_PUBLISHED &&
        subject_has(&work->subject, source->name, source_app(source)))
      status = begin_export(save, work, source, error);
  if (status == PSLITE_OK)
    file_sinks_measure(save->sinks);
  return status;
}

static void end_export(struct export *export) {
  if (export->is_open)
    export->source->ops->end_export(export->source);
  export->is_open = false;
}

static pslite_status run_export(struct save *save, struct work *work, struct export *export,
                                struct error *error) {
  struct source *source = export->source;
  pslite_status status = PSLITE_PENDING;
  while (status == PSLITE_PENDING) {
    if ((status = work->check(work, error)) != PSLITE_OK ||
        (status = file_sinks_await_room(save->sinks, error)) != PSLITE_OK)
      return status;
    status = source->ops->export_piece(source, error);
  }
  if (status == PSLITE_OK)
    end_export(export);
  return name_source(source, status, error);
}

static json_t *describe(const struct export *export) {
  const struct source *source = export->source;
  json_t *files = json_array();
  for (unsigned i = 0; i < source->part_count; i++) {
    const struct file_entry *entry = file_sink_entry(export->sinks[i]);
    if (entry && json_array_append_new(files, file_entry_to_json(entry)) != 0) {
      json_decref(files);
      return NULL;
    }
  }
  return json_pack("{ss ss so so so so}", "kind", source_kind_name(source), "name", source->name,
                   "declaration", fields_to_json(&source->declaration), "tensors",
                   layout_to_json(&source->layout), "state", fields_to_json(&export->state),
                   "files", files);
}

pslite_status save_write(struct save *save, struct work *work, json_t **items,
                         struct error *error) {
  pslite_status status = PSLITE_OK;
  LIST_EACH (entry, &save->exports)
    if (status == PSLITE_OK)
      status = run_export(save, work, CONTAINER_OF(entry, struct export, entry), error);
  if (status == PSLITE_OK)
    status = file_sinks_finish(save->sinks, error);
  *items = json_array();
  LIST_EACH (entry, &save->exports)
    if (status == PSLITE_OK &&
        json_array_append_new(*items, describe(CONTAINER_OF(entry, struct export, entry))) != 0)
      status = FAIL(error, PSLITE_NO_MEMORY,
                    "there is no memory for the manifest, or a name is not in UTF-8");
  return status;
}

void save_end(struct save *save) {
  if (save->sinks) {
    file_sinks_give_up(save->sinks);
    LIST_EACH (entry, &save->exports) {
      struct export *export = CONTAINER_OF(entry, struct export, entry);
      end_export(export);
      free(export);
    }
    file_sinks_destroy(save->sinks);
  }
  folder_close(&save->folder);
}
