/* Each line of the input is an entry: its first byte picks a known variable, or none, and the list
 * that it goes in. Whatever is accepted must mean the same when it is shown and read again. */
#include "config/table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_ENTRIES = 16, ENTRY_CAPACITY = 2 * SETTING_VALUE_CAPACITY };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition) {
  if (!condition)
    abort();
}

static void check_printable(const char *message) {
  for (; *message; message++)
    require((unsigned char)*message >= ' ' || strncmp(message, "\n ", 2) == 0);
}

static void check_logged(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  check_printable(message);
}

static const char *variable_at(size_t index) {
  for (size_t i = 0; i < setting_count; i++) {
    if (index-- == 0)
      return setting_table[i].name;
    for (const struct setting_alias *alias = setting_table[i].aliases; alias && alias->name;
         alias++)
      if (index-- == 0)
        return alias->name;
  }
  return NULL;
}

/* What follows PSLITE_TOKEN_FILE becomes the content of `file`: the fuzzer never names a path. */
static void make_entry(char entry[ENTRY_CAPACITY], const uint8_t *line, size_t size, int file) {
  const char *variable = variable_at(line[0] % 64);
  snprintf(entry, ENTRY_CAPACITY, "%s%s%.*s", variable ? variable : "", variable ? "=" : "",
           (int)size - 1, (const char *)line + 1);
  if (strstr(entry, "PSLITE_TOKEN_FILE")) {
    require(ftruncate(file, 0) == 0 && pwrite(file, line + 1, size - 1, 0) >= 0);
    snprintf(entry, ENTRY_CAPACITY, "PSLITE_TOKEN_FILE=/proc/self/fd/%d", file);
  }
}

static void check_round_trip(const struct settings *settings) {
  static struct settings again;
  static struct setting_description shown;
  again = *settings;
  for (size_t i = 0; settings_describe(settings, i, &shown); i++) {
    const struct setting *setting = &setting_table[i];
    if (!shown.value[0] || setting->type == SETTING_SECRET)
      continue;
    require(setting_parse(setting, shown.value, &again));
    require(memcmp((const char *)settings + setting->offset, (char *)&again + setting->offset,
                   setting->size) == 0);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static const char *const job[] = {"DMLC_ROLE=joint", "DMLC_NUM_SERVER=2", "DMLC_NUM_WORKER=4",
                                    "DMLC_PS_ROOT_URI=localhost", "DMLC_PS_ROOT_PORT=9000"};
  static char entries[MAX_ENTRIES][ENTRY_CAPACITY];
  static struct settings settings;
  const char *lists[2][MAX_ENTRIES + COUNT_OF(job) + 1] = {{NULL}};
  size_t counts[2] = {0};
  int file = memfd_create("token", MFD_CLOEXEC);
  for (size_t i = 0; i < MAX_ENTRIES && size > 0; i++) {
    const uint8_t *end = memchr(data + 1, '\n', size - 1);
    size_t length = end ? (size_t)(end - data) : size;
    make_entry(entries[i], data, length, file);
    size_t list = data[0] / 128;
    lists[list][counts[list]++] = entries[i];
    data += length + (end != NULL);
    size -= length + (end != NULL);
  }
  memcpy(&lists[1][counts[1]], job, sizeof job);

  struct log *log = log_create(check_logged, NULL);
  pslite_status status = settings_read(&settings, lists[0], lists[1], log, &thread_error);
  require(status == PSLITE_OK || status == PSLITE_BAD_SETTING);
  if (status == PSLITE_OK)
    check_round_trip(&settings);
  else
    check_printable(pslite_last_error());
  log_destroy(log);
  close(file);
  return 0;
}
