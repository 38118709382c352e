/* `pslite snapshot`: describes a snapshot, and verifies its files. */
#include "subcommands.h"

#include <pslite/pslite.h>

#include <getopt.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "usage: pslite snapshot FOLDER\n"
    "\n"
    "Describes the snapshot in FOLDER, and verifies every byte of its files. It needs no job.\n"
    "The exit status is 0 if the snapshot is whole, and 1 if it is not.\n";

struct totals {
  size_t item_count, file_count;
  uint64_t size;
};

static const char *plural(uint64_t count) {
  return count == 1 ? "" : "s";
}

static void print_item(void *context, const pslite_snapshot_item *item) {
  struct totals *totals = context;
  if (totals->item_count++ == 0)
    printf("pslite snapshot, format version %d\n", item->version);
  totals->file_count += item->file_count;
  totals->size += item->size;
  if (strcmp(item->kind, "table") == 0)
    printf("\ntable \"%s\"\n", item->name);
  else
    printf("\napplication %s (%s)\n", item->name,
           strcmp(item->kind, "summing") == 0 ? "summing server" : item->kind);
  printf("  declaration  %s\n  tensors      %s\n  placement    %s\n", item->declaration,
         item->tensors, item->placement);
  printf("  saved        %s, by %d server%s\n", item->saved_at, item->server_count,
         plural((uint64_t)item->server_count));
  printf("  contents     %" PRIu64 " key%s in %zu file%s, %" PRIu64 " bytes\n", item->key_count,
         plural(item->key_count), item->file_count, plural(item->file_count), item->size);
  fflush(stdout);
}

static void show_progress(void *context, uint64_t done, uint64_t total) {
  (void)context;
  fprintf(stderr, "\rverifying: %3.0f%%", 100.0 * (double)done / (double)total);
}

static int check(const char *folder) {
  struct totals totals = {0};
  bool shows_progress = isatty(STDERR_FILENO);
  pslite_status status =
      pslite_check_snapshot(folder, print_item, shows_progress ? show_progress : NULL, &totals);
  if (shows_progress)
    fputs("\r               \r", stderr);
  if (status != PSLITE_OK) {
    fprintf(stderr, "pslite snapshot: %s\n", pslite_last_error());
    return EXIT_FAILURE;
  }
  printf("\nverified %zu file%s, %" PRIu64 " bytes: the snapshot is whole\n", totals.file_count,
         plural(totals.file_count), totals.size);
  return EXIT_SUCCESS;
}

static int snapshot_main(int argc, char **argv) {
  static const struct option names[] = {{"help", no_argument, NULL, 'h'}, {NULL, 0, NULL, 0}};
  argv[0] = "pslite snapshot"; /* for getopt's messages */
  int letter = getopt_long(argc, argv, "h", names, NULL);
  if (letter == -1 && optind + 1 == argc)
    return check(argv[optind]);
  fputs(usage, letter == 'h' ? stdout : stderr);
  return letter == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
}

const struct subcommand snapshot_subcommand = {
    "snapshot", snapshot_main, "describe a snapshot, and verify its files", {NULL}};
