#include "snapshot/server/load.h"

#include "base/text.h"
#include "cluster/placement.h"
#include "shards/keeper.h"
#include "snapshot/format/tensor_reader.h"
#include "snapshot/server/key_filter.h"
#include "snapshot/server/sources.h"
#include "transport/server/services.h"

/* One item of the snapshot, on its way into a source. */
struct import {
  struct item item;
  struct source *source; /* NULL for a table that has yet to be made */
  struct key_filter filter;
  uint64_t size, count; /* of the files that this server reads, and of its records in them */
  bool is_held;         /* the source has been filled, and its requests wait */
};

static struct item_title title_of(const struct import *import) {
  return item_title(import->item.kind, import->item.name);
}

pslite_status load_open(struct load *load, const struct work *work, struct error *error) {
  pslite_status status = folder_open(&load->folder, work->path, FOLDER_READ, error);
  return status == PSLITE_OK ? manifest_read(&load->folder, &load->manifest, error) : status;
}

/* ---- Choosing what to read ---- */

/* Looks at the first `count` of our fields, or with 0 at all. */
static const char *find_difference(const struct fields *ours, const struct fields *theirs,
                                   size_t count) {
  for (size_t i = 0; i < (count ? count : ours->count); i++)
    if (strcmp(ours->all[i].value, fields_get(theirs, ours->all[i].name)) != 0)
      return ours->all[i].name;
  return NULL;
}

static pslite_status refuse_difference(const struct import *import, const char *what,
                                       const char *saved, const char *declared,
                                       struct error *error) {
  char name[128];
  text_escape(name, sizeof name, what, strlen(what));
  return FAIL(error, PSLITE_INVALID, "%s has %s=%s in the snapshot, but %s=%s in this job",
              title_of(import).text, name, text_quote(saved).text, name, text_quote(declared).text);
}

static pslite_status compare_declarations(const struct import *import, struct error *error) {
  const struct item *item = &import->item;
  const struct source *source = import->source;
  if (strcmp(item->kind, source_kind_name(source)) != 0)
    return refuse_difference(import, "kind", item->kind, source_kind_name(source), error);
  size_t binding = source->binding_field_count;
  const char *name = find_difference(&source->declaration, &item->declaration, binding);
  if (name || (!binding && (name = find_difference(&item->declaration, &source->declaration, 0))))
    return refuse_difference(import, name, fields_get(&item->declaration, name),
                             fields_get(&source->declaration, name), error);
  bool is_declared = source->has_column_field;
  if (source->column_field &&
      is_declared != (*fields_get(&item->declaration, source->column_field) != '\0'))
    return FAIL(error, PSLITE_INVALID, "%s has `%s` in %s, but not in %s. Declare it %s `%s`",
                title_of(import).text, source->column_field,
                is_declared ? "this job" : "the snapshot",
                is_declared ? "the snapshot" : "this job", is_declared ? "without" : "with",
                source->column_field);
  struct layout_text saved = layout_text(&item->layout), declared = layout_text(&source->layout);
  if (strcmp(saved.text, declared.text) != 0)
    return refuse_difference(import, "tensors", saved.text, declared.text, error);
  return PSLITE_OK;
}

static pslite_status choose_filter(struct import *import, const struct work *work,
                                   const struct load_placement *given, struct error *error) {
  const struct item *item = &import->item;
  struct key_filter *filter = &import->filter;
  *filter =
      (struct key_filter){pslite_place_by_hash, given->context,
                          pslite_rank(work->node, PSLITE_SERVER), (int)work->map->server_count,
                          places_by_shard(work->node->cluster, work->map) ? work->map : NULL};
  if (filter->map)
    return PSLITE_OK;
  const char *name = json_string_value(json_object_get(given->names, item->name));
  name = name ? name : item->placement;
  if (item->app < 0 || filter->server_count == 1 || (!given->function && !strcmp(name, "any")))
    return PSLITE_OK;
  filter->placement = given->function ? given->function : placement_named(name);
  bool is_as_saved = strcmp(item->placement, "custom") == 0 &&
                     json_array_size(item->states) == (size_t)filter->server_count;
  if (filter->placement || is_as_saved || !json_array_size(item->files))
    return PSLITE_OK;
  return FAIL(
      error, PSLITE_INVALID,
      "%s is placed by a function of the program, and its keys must move from %zu servers "
      "to %d.\n  Give that function to pslite_load_own_shards on every server, or load with "
      "a built-in placement",
      title_of(import).text, json_array_size(item->states), filter->server_count);
}

/* Adds the import to the load, unless it is for an application that only other servers serve. */
static pslite_status plan_import(struct load *load, struct import *import, struct work *work,
                                 struct error *error) {
  const struct item *item = &import->item;
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < json_array_size(item->files) && status == PSLITE_OK; i++) {
    struct file_entry entry = item_file(item, i);
    if (key_filter_share(&import->filter, &entry) == SHARE_NONE)
      continue;
    import->size += entry.size;
    status = tensor_file_find(&load->folder, &entry, error);
  }
  if (status != PSLITE_OK)
    return status;
  if (item->app < 0) {
    import->source = sources_find(work->node, item->name, -1);
  } else {
    uint32_t app = (uint32_t)item->app;
    status = sources_find_app(work, app, load->awaits_handlers, &import->source, error);
    if (status == PSLITE_INVALID && !import->size && !import->source &&
        !services_find(work->node->server, PSLITE_WORKER, app))
      return PSLITE_OK;
  }
  load->import_count++;
  return status == PSLITE_OK && import->source ? compare_declarations(import, error) : status;
}

static pslite_status plan_imports(struct load *load, struct work *work,
                                  const struct load_placement *placement, struct error *error) {
  size_t count = json_array_size(manifest_items(load->manifest));
  load->imports = calloc(count, sizeof *load->imports);
  if (!load->imports)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = PSLITE_OK;
  bool has_subject = false;
  for (size_t i = 0; i < count && status == PSLITE_OK; i++) {
    struct import *import = &load->imports[load->import_count];
    item_at(load->manifest, i, &import->item);
    if (!subject_has(&work->subject, import->item.name, import->item.app))
      continue;
    has_subject = true;
    status = choose_filter(import, work, placement, error);
    if (status == PSLITE_OK)
      status = plan_import(load, import, work, error);
  }
  if (has_subject)
    return status;
  if (work->subject.app >= 0)
    return FAIL(error, PSLITE_INVALID, "the snapshot has no application %lld",
                (long long)work->subject.app);
  return FAIL(error, PSLITE_INVALID, "the snapshot has no %s",
              item_title("table", work->subject.table).text);
}

/* ---- Reading ---- */

static void choose_state(const struct import *import, const struct work *work,
                         struct fields *state) {
  size_t count = json_array_size(import->item.states), chosen = 0;
  uint64_t highest = 0;
  for (size_t server = 0; server < count; server++) {
    item_state(&import->item, server, state);
    if (fields_get_number(state, "step") > highest) {
      highest = fields_get_number(state, "step");
      chosen = server;
    }
  }
  if (count == work->map->owner_count)
    chosen = owner_number(work->map, import->filter.rank);
  item_state(&import->item, chosen, state);
}

static uint64_t step_shift(const struct import *import, const struct work *work,
                           const struct file_entry *entry) {
  struct fields restored, saved;
  choose_state(import, work, &restored);
  item_state(&import->item, entry->server, &saved);
  return fields_get_number(&restored, "step") - fields_get_number(&saved, "step");
}

struct pass {
  struct work *work;
  struct import *import;
  struct source *source; /* receives the records; NULL if they are only counted */
  bool filters;
  uint64_t step_shift;
  /* Damage may be what an import fails on. So the file is still verified to its end. */
  struct failure import_failure;
};

static pslite_status take_piece(void *context, struct records *records, size_t read_size,
                                struct error *error) {
  struct pass *pass = context;
  struct import *import = pass->import;
  atomic_fetch_add(&pass->work->done, read_size);
  pslite_status status = pass->work->check(pass->work, error);
  if (status == PSLITE_OK && pass->filters)
    status = key_filter_apply(&import->filter, &import->item.layout, records, error);
  if (status != PSLITE_OK || !records->count)
    return status;
  records->step_shift = pass->step_shift;
  import->count += records->value_offset ? 0 : records->count;
  if (pass->source && pass->import_failure.status == PSLITE_OK &&
      (status = pass->source->ops->import(pass->source, records, error)) != PSLITE_OK)
    failure_format(&pass->import_failure, status, "%s: %s", title_of(import).text, error->text);
  return PSLITE_OK;
}

static void announce_count(const struct item *item, struct source *source) {
  uint64_t count = 0;
  for (size_t i = 0; i < json_array_size(item->files); i++)
    count += item_file(item, i).count;
  source->ops->expect(source, count);
}

static pslite_status read_files(const struct load *load, struct work *work, struct import *import,
                                struct source *source, struct error *error) {
  struct pass pass = {.work = work, .import = import, .source = source};
  struct record_visitor visitor = {take_piece, &pass, !source || source->splits_values};
  pslite_status status = PSLITE_OK;
  import->count = 0;
  if (source && source->ops->expect)
    announce_count(&import->item, source);
  for (size_t i = 0; i < json_array_size(import->item.files) && status == PSLITE_OK; i++) {
    struct file_entry entry = item_file(&import->item, i);
    enum file_share share = key_filter_share(&import->filter, &entry);
    pass.filters = share == SHARE_SOME;
    if (share == SHARE_NONE)
      continue;
    pass.step_shift = step_shift(import, work, &entry);
    status = tensor_file_read(&load->folder, &entry, &import->item.layout, &visitor, error);
    if (status == PSLITE_OK)
      status = failure_report(&pass.import_failure, error);
  }
  failure_clear(&pass.import_failure);
  return status;
}

pslite_status load_verify(struct load *load, struct work *work,
                          const struct load_placement *placement, struct error *error) {
  pslite_status status = plan_imports(load, work, placement, error);
  if (status == PSLITE_OK)
    status = sources_take_turn(work, error);
  if (status != PSLITE_OK)
    return status;
  load->has_turn = true;
  /* A source that made its requests wait would also hold up the shards that this server follows. */
  bool may_hold = !keeper_holds_copies(work->node->keeper);
  for (struct import *import = load->imports; import < load->imports + load->import_count;
       import++) {
    struct source *source = import->source;
    import->is_held =
        may_hold && source && source->ops->begin_load && source->ops->begin_load(source, true);
    atomic_fetch_add(&work->total, import->size * (import->is_held ? 1 : 2));
  }
  for (size_t i = 0; i < load->import_count && status == PSLITE_OK; i++) {
    struct import *import = &load->imports[i];
    status = read_files(load, work, import, import->is_held ? import->source : NULL, error);
  }
  return status;
}

void load_release(struct load *load, struct work *work) {
  for (size_t i = 0; i < load->import_count; i++) {
    struct import *import = &load->imports[i];
    if (!import->is_held)
      continue;
    struct error ignored;
    pslite_status status = import->source->ops->drop(import->source, &work->shards, &ignored);
    import->source->ops->end_load(import->source, status == PSLITE_OK ? LOAD_UNDONE : LOAD_PARTIAL,
                                  NULL);
    import->is_held = false;
    atomic_fetch_add(&work->total, import->size);
  }
}

static pslite_status make_table(const struct load *load, struct import *import, struct work *work,
                                struct error *error) {
  pslite_status status = sources_make_table(work, &import->item, load->awaits_handlers, error);
  if (status != PSLITE_OK)
    return status;
  import->source = sources_find(work->node, import->item.name, -1);
  return import->source ? compare_declarations(import, error)
                        : FAIL(error, PSLITE_INVALID, "it has no %s", title_of(import).text);
}

pslite_status load_prepare(struct load *load, struct work *work, struct error *error) {
  int64_t growth = 0;
  /* A server follows about as many records as it owns. */
  uint64_t copies = min_size((size_t)cluster_replicas(work->node->cluster), work->map->owner_count);
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < load->import_count && status == PSLITE_OK; i++) {
    struct import *import = &load->imports[i];
    if (!import->source)
      status = make_table(load, import, work, error);
    if (status == PSLITE_OK && !import->is_held && import->source->ops->check_room)
      status =
          import->source->ops->check_room(import->source, copies * import->count, &growth, error);
  }
  return status;
}

/* ---- Replacing ---- */

static void end_load(const struct import *import, const struct work *work, bool is_complete) {
  struct source *source = import->source;
  struct fields state;
  choose_state(import, work, &state);
  if (source->ops->end_load)
    source->ops->end_load(source, is_complete ? LOAD_COMPLETE : LOAD_PARTIAL,
                          is_complete ? &state : NULL);
}

static pslite_status replace(const struct load *load, struct work *work, struct import *import,
                             struct error *error) {
  struct source *source = import->source;
  if (source->ops->begin_load)
    (void)source->ops->begin_load(source, false);
  pslite_status status = source->ops->drop(source, &work->shards, error);
  if (status == PSLITE_OK)
    status = read_files(load, work, import, source, error);
  end_load(import, work, status == PSLITE_OK);
  return status == PSLITE_OK ? status
                             : FAIL(error, status, "%s.\n  It now holds only a part of %s",
                                    error->text, title_of(import).text);
}

/* The sources that are held go first. Their requests block threads that a handler's import needs.
 * A failure doesn't stop the other imports, whose sources would go on as if they had been loaded.
 */
pslite_status load_replace(struct load *load, struct work *work, struct error *error) {
  work->must_go_on = true;
  for (size_t i = 0; i < load->import_count; i++) {
    struct import *import = &load->imports[i];
    if (!import->is_held)
      continue;
    end_load(import, work, true);
    import->is_held = false;
    import->source = NULL;
  }
  struct failure failure = {0};
  for (size_t i = 0; i < load->import_count; i++) {
    struct import *import = &load->imports[i];
    pslite_status status = import->source ? replace(load, work, import, error) : PSLITE_OK;
    failure_record(&failure, status, error->text);
  }
  pslite_status status = failure_report(&failure, error);
  failure_clear(&failure);
  keeper_note_load(work->node->keeper);
  sources_end_turn(work);
  load->has_turn = false;
  return status;
}

void load_end(struct load *load, struct work *work) {
  load_release(load, work);
  if (load->has_turn)
    sources_end_turn(work);
  free(load->imports);
  json_decref(load->manifest);
  folder_close(&load->folder);
}
