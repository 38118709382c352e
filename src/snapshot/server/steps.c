#include "snapshot/server/steps.h"

#include "base/text.h"
#include "shards/keeper.h"
#include "snapshot/server/sources.h"

bool step_is_first(enum step step, bool is_first_owner) {
  return is_first_owner ? step == STEP_OPEN_SAVE || step == STEP_OPEN_LOAD
                        : step == STEP_BEGIN_SAVE || step == STEP_VERIFY;
}

static bool is_inside(const char *path, const char *root) {
  size_t size = strlen(root);
  while (size && root[size - 1] == '/')
    size--;
  if (strncmp(path, root, size) != 0 || (path[size] && path[size] != '/'))
    return false;
  for (const char *dots = path + size; (dots = strstr(dots, "/..")); dots += 3)
    if (!dots[3] || dots[3] == '/')
      return false;
  return true;
}

static pslite_status check_path(const struct work *work, struct error *error) {
  const struct settings *settings = &work->node->settings;
  const char *root = settings->snapshot_root;
  if (work->path[0] != '/')
    return FAIL(error, PSLITE_PROTOCOL, "it got a relative path");
  if (!*root && settings->allow_anyone)
    return FAIL(error, PSLITE_INVALID,
                "anyone may join this job (PSLITE_ALLOW_ANYONE), so workers may not choose where "
                "the servers read and write.\n  Set PSLITE_SNAPSHOT_ROOT on the servers");
  if (*root && !is_inside(work->path, root))
    return FAIL(error, PSLITE_INVALID,
                "its PSLITE_SNAPSHOT_ROOT allows only paths that begin with %s and have no \"..\"",
                text_quote(root).text);
  return PSLITE_OK;
}

static pslite_status open_load(struct load *load, struct work *work, json_t **result,
                               struct error *error) {
  pslite_status status = load_open(load, work, error);
  if (status != PSLITE_OK)
    return status;
  json_t *placements = json_object();
  int failures = 0;
  struct item item;
  for (size_t i = 0; i < json_array_size(manifest_items(load->manifest)); i++) {
    item_at(load->manifest, i, &item);
    if (item.app >= 0 && json_array_size(item.files) &&
        subject_has(&work->subject, item.name, item.app))
      failures += json_object_set_new(placements, item.name, json_string(item.placement));
  }
  *result =
      json_pack("{ss so}", "checksum", manifest_checksum(load->manifest), "placements", placements);
  return *result && !failures ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
}

static pslite_status verify(struct load *load, struct work *work, const json_t *request,
                            struct error *error) {
  pslite_status status = load->manifest ? PSLITE_OK : load_open(load, work, error);
  if (status == PSLITE_OK && !json_equal(json_object_get(request, "checksum"),
                                         json_object_get(load->manifest, "checksum")))
    status = FAIL(error, PSLITE_BAD_SNAPSHOT,
                  "it finds another manifest there than server %d, or a save has just replaced it",
                  first_owner(work->map));
  if (status != PSLITE_OK)
    return FAIL(error, status, "%s.\n  All servers must share the folder's file system",
                error->text);
  struct load_placement placement = {.names = json_object_get(request, "placements")};
  load->awaits_handlers = true;
  return load_verify(load, work, &placement, error);
}

static bool may_follow(const struct steps *steps, enum step step) {
  return step == steps->last + 1 && step != STEP_OPEN_LOAD &&
         (step != STEP_COMMIT || steps->commit.folder.path);
}

pslite_status steps_run(struct steps *steps, struct work *work, enum step step, json_t *request,
                        json_t **result, struct error *error) {
  pslite_status status = PSLITE_OK;
  if (!steps->has_begun)
    status = check_path(work, error);
  else if (!may_follow(steps, step))
    status = FAIL(error, PSLITE_PROTOCOL, "it got a step out of order");
  bool begins_save = !steps->has_begun && (step == STEP_OPEN_SAVE || step == STEP_BEGIN_SAVE);
  if (status == PSLITE_OK && (begins_save || step == STEP_VERIFY))
    status = sources_await_own_loads(work, error);
  if (status == PSLITE_OK && !steps->has_begun)
    status = work_await_map(work, error);
  if (status == PSLITE_OK && begins_save)
    status = save_take_turn(&steps->save, work, error);
  if (status != PSLITE_OK)
    return status;
  steps->has_begun = true;
  steps->last = step;
  switch (step) {
  case STEP_OPEN_SAVE:
    return commit_open(&steps->commit, work, error);
  case STEP_BEGIN_SAVE:
    return save_begin(&steps->save, work, &steps->commit, error);
  case STEP_WRITE:
    return save_write(&steps->save, work, result, error);
  case STEP_COMMIT:
    return json_array_size(request) ? commit_items(&steps->commit, request, error)
                                    : FAIL(error, PSLITE_NO_MEMORY, "it could not read the items");
  case STEP_OPEN_LOAD:
    return open_load(&steps->load, work, result, error);
  case STEP_VERIFY:
    return verify(&steps->load, work, request, error);
  case STEP_PREPARE:
    return load_prepare(&steps->load, work, error);
  default:
    status = load_replace(&steps->load, work, error);
    return status == PSLITE_OK ? keeper_await_replicas(work->node->keeper, true, error) : status;
  }
}

/* A save's turn outlasts its lock on the folder. A server that was drained meanwhile would still
 * hold that lock when the worker starts again without it. */
void steps_end(struct steps *steps, struct work *work) {
  load_end(&steps->load, work);
  save_end(&steps->save);
  commit_close(&steps->commit);
  if (steps->save.has_turn)
    sources_end_turn(work);
}
