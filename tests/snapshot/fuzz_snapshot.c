/* Fuzzes the reader of manifests and of safetensors files. The input is a list of edits to a valid
 * snapshot, since random bytes would stop at the first brace. The checksum of the manifest is then
 * made right again, so that the edited items reach the checks behind it. */
#include "pslite/snapshot.h"
#include "snapshot/format/checksum.h"
#include "snapshot/format/tensor_writer.h"

#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#define require(condition) ((condition) ? (void)0 : abort())

struct text {
  char bytes[8192];
  size_t size;
};

static char path[] = "/dev/shm/pslite-fuzz-XXXXXX";
static struct folder folder;
static char file_name[NAME_MAX + 1];
static struct text valid_items, valid_file;

static void remove_folder(void) {
  (void)unlinkat(folder.fd, file_name, 0);
  (void)unlinkat(folder.fd, MANIFEST_NAME, 0);
  (void)rmdir(path);
}

static void make_valid_snapshot(void) {
  static const struct record_layout layout = {
      4,
      {{"keys", "U64", 0}, {"lengths", "I64", 0}, {"rows", "F32", 2}, {"values", "U8", 4}},
      true};
  static const uint64_t columns[4][3] = {{1, 2, UINT64_MAX}, {1, 0, 5}, {0}, {0}};
  struct error error;
  struct tensor_writer writer = {0};
  require(mkdtemp(path) && !folder_open(&folder, path, FOLDER_WRITE, &error) &&
          !atexit(remove_folder));
  require(!tensor_writer_open(&writer, &folder, "fuzz", 1, &layout, 3, &error));
  for (size_t i = 0; i < layout.count; i++)
    require(!tensor_writer_append(&writer, i, columns[i], sizeof columns[i], &error));
  require(!tensor_writer_finish(&writer, &error));
  json_t *items = json_pack("[{ss ss ss ss s{ss} so s[{ss}] s[o]}]", "kind", "summing", "name", "0",
                            "placement", "hash", "saved_at", "now", "declaration", "a", "b",
                            "tensors", layout_to_json(&layout), "states", "step", "1", "files",
                            file_entry_to_json(&writer.entry));
  valid_items.size = json_dumpb(items, valid_items.bytes, sizeof valid_items.bytes, JSON_COMPACT);
  json_decref(items);
  memcpy(file_name, writer.file.name, sizeof file_name);
  struct file file;
  valid_file.size = writer.entry.size;
  require(!file_open(&file, &folder, file_name, &error) &&
          !file_read(&file, valid_file.bytes, valid_file.size, 0, &error));
  file_close(&file);
  tensor_writer_close(&writer);
}

/* An edit is its kind, two bytes of position, and a byte. */
static void edit(struct text *text, const uint8_t *change) {
  static const char *const words[] = {
      "-1", "0", "9223372036854775807", "4294967296", "1e9", "../", "[]", "\"\""};
  size_t at = (size_t)(change[1] | change[2] << 8) % (text->size + 1);
  const char *word = words[change[3] % COUNT_OF(words)];
  size_t size = strlen(word), kind = change[0] >> 2 & 3;
  if (kind == 0 && at < text->size) {
    text->bytes[at] = (char)change[3];
  } else if (kind == 1 && at < text->size) {
    memmove(text->bytes + at, text->bytes + at + 1, --text->size - at);
  } else if (kind > 1 && text->size + size < sizeof text->bytes) {
    /* Kind 3 takes the room from the padding of a header, so that the tensors stay in place. */
    bool keeps_size = kind == 3 && at + size < 4096 && text->size > 4096;
    memmove(text->bytes + at + size, text->bytes + at,
            (keeps_size ? 4096 - size : text->size) - at);
    for (size_t i = 0; i < size; i++)
      text->bytes[at + i] = word[i];
    text->size += keeps_size ? 0 : size;
  }
}

static void store(const char *name, const struct text *text) {
  int fd = openat(folder.fd, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  require(fd >= 0 && write(fd, text->bytes, text->size) == (ssize_t)text->size && !close(fd));
}

static void wrap_items(const struct text *items, struct text *manifest) {
  json_t *parsed = json_loadb(items->bytes, items->size, 0, NULL);
  char *canonical = parsed ? json_to_text(parsed, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
  int size = snprintf(manifest->bytes, sizeof manifest->bytes,
                      "{\"format\":\"pslite snapshot\",\"version\":1,\"checksum\":\"%016" PRIx64
                      "\",\"items\":%.*s}",
                      canonical ? checksum_of(canonical, strlen(canonical)) : 0, (int)items->size,
                      items->bytes);
  manifest->size = min_size((size_t)size, sizeof manifest->bytes - 1);
  free(canonical);
  json_decref(parsed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static struct text items, file, manifest;
  if (!folder.path)
    make_valid_snapshot();
  items = valid_items;
  file = valid_file;
  for (size_t at = 0; at + 4 <= size; at += 4)
    if (data[at] % 4 < 3)
      edit(data[at] % 4 ? &file : &items, data + at);
  wrap_items(&items, &manifest);
  for (size_t at = 0; at + 4 <= size; at += 4)
    if (data[at] % 4 == 3)
      edit(&manifest, data + at);
  store(MANIFEST_NAME, &manifest);
  store(file_name, &file);
  pslite_status status = pslite_check_snapshot(path, NULL, NULL, NULL);
  bool is_unchanged =
      file.size == valid_file.size && !memcmp(file.bytes, valid_file.bytes, file.size);
  require(status == PSLITE_OK || (status == PSLITE_BAD_SNAPSHOT && size >= 4));
  require(status != PSLITE_OK || is_unchanged || items.size != valid_items.size ||
          memcmp(items.bytes, valid_items.bytes, items.size) != 0);
  return 0;
}
