#include "snapshot/server/commit.h"

#include "base/text.h"
#include "snapshot/format/tensor_reader.h"
#include "snapshot/server/sources.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

struct file_name commit_draft_name(const struct work *work) {
  return own_file_name("manifest", work->id, true);
}

/* Returns an object whose members are the names of the manifest's files, or NULL. */
static json_t *list_files(const json_t *manifest) {
  json_t *names = json_object();
  struct item item;
  for (size_t i = 0; i < json_array_size(manifest_items(manifest)); i++) {
    item_at(manifest, i, &item);
    for (size_t j = 0; j < json_array_size(item.files); j++)
      if (json_object_set(names, item_file(&item, j).name, json_true()) != 0) {
        json_decref(names);
        return NULL;
      }
  }
  return names;
}

/* A reader may still need the files of the previous manifest. They then stay until the next save,
 * as do files that can't be removed. */
static void sweep(const struct commit *commit) {
  const struct folder *folder = &commit->folder;
  json_t *kept =
      commit->may_sweep && !folder_has_reader(folder) ? list_files(commit->manifest) : NULL;
  int fd = kept ? openat(folder->fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
  DIR *listing = fd >= 0 ? fdopendir(fd) : NULL;
  for (const struct dirent *entry; listing && (entry = readdir(listing));)
    if (is_own_file_name(entry->d_name) && !json_object_get(kept, entry->d_name))
      (void)unlinkat(folder->fd, entry->d_name, 0);
  if (listing)
    closedir(listing);
  else if (fd >= 0)
    close(fd);
  json_decref(kept);
}

pslite_status commit_open(struct commit *commit, const struct work *work, struct error *error) {
  pslite_status status = folder_open(&commit->folder, work->path, FOLDER_COMMIT, error);
  if (status == PSLITE_OK && file_exists(&commit->folder, MANIFEST_NAME))
    status = manifest_read(&commit->folder, &commit->manifest, error);
  if (status == PSLITE_BAD_SNAPSHOT)
    return FAIL(error, status,
                "%s.\n  A save doesn't overwrite what it can't read. Remove that file, or use "
                "another folder",
                error->text);
  /* A save that was killed may have renamed its manifest without syncing the folder. */
  if (status == PSLITE_OK)
    status = folder_sync(&commit->folder, error);
  if (status != PSLITE_OK)
    return status;
  commit->may_sweep = true;
  sweep(commit);
  return file_create(&commit->draft, &commit->folder, commit_draft_name(work).text, error);
}

pslite_status commit_check_sources(const struct commit *commit, const struct work *work,
                                   struct error *error) {
  struct item item;
  for (size_t i = 0; i < json_array_size(manifest_items(commit->manifest)); i++) {
    item_at(commit->manifest, i, &item);
    if (subject_is_everything(&work->subject) && !sources_find(work->node, item.name, item.app))
      return FAIL(error, PSLITE_INVALID,
                  "the snapshot in that folder has %s, which this job doesn't hold and would "
                  "destroy.\n  Use another folder, or remove this one first",
                  item_title(item.kind, item.name).text);
  }
  return PSLITE_OK;
}

static pslite_status find_files(const struct folder *folder, const json_t *manifest, size_t count,
                                struct error *error) {
  struct item item;
  for (size_t i = 0; i < count; i++) {
    item_at(manifest, i, &item);
    for (size_t j = 0; j < json_array_size(item.files); j++) {
      struct file_entry entry = item_file(&item, j);
      if (tensor_file_find(folder, &entry, error) != PSLITE_OK)
        return FAIL(error, PSLITE_SYSTEM,
                    "%s, though a server has just written it.\n  All servers must share the "
                    "folder's file system",
                    error->text);
    }
  }
  return PSLITE_OK;
}

/* NFS may report the failure of a rename that has happened, so nothing is swept after a failure. */
static pslite_status replace_manifest(struct commit *commit, json_t *manifest,
                                      struct error *error) {
  const struct folder *folder = &commit->folder;
  pslite_status status = manifest_write(manifest, &commit->draft, error);
  if (status != PSLITE_OK)
    return status;
  commit->may_sweep = false;
  if (renameat(folder->fd, commit->draft.name, folder->fd, MANIFEST_NAME) != 0)
    return FAIL_ERRNO(error, errno, "could not rename the new manifest in %s",
                      text_quote(folder->path).text);
  if ((status = folder_sync(folder, error)) != PSLITE_OK)
    return FAIL(error, status,
                "%s. The new snapshot is in place, but a crash may bring the previous one back",
                error->text);
  json_decref(commit->manifest);
  commit->manifest = json_incref(manifest);
  commit->may_sweep = true;
  return PSLITE_OK;
}

pslite_status commit_items(struct commit *commit, json_t *items, struct error *error) {
  size_t new_count = json_array_size(items);
  const json_t *earlier = manifest_items(commit->manifest);
  for (size_t i = 0; i < json_array_size(earlier); i++)
    if (!items_find(items, json_array_get(earlier, i)) &&
        json_array_append(items, json_array_get(earlier, i)) != 0)
      return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  json_t *manifest = NULL;
  pslite_status status = manifest_create(items, &manifest, error);
  if (status == PSLITE_OK)
    status = find_files(&commit->folder, manifest, new_count, error);
  if (status == PSLITE_OK)
    status = replace_manifest(commit, manifest, error);
  json_decref(manifest);
  return status;
}

void commit_close(struct commit *commit) {
  file_close(&commit->draft);
  sweep(commit);
  json_decref(commit->manifest);
  folder_close(&commit->folder);
}
