/* The `pslite` command: finds a subcommand in a table and runs it. */
#include "json_output.h"
#include "subcommands.h"

#include <pslite/pslite.h>

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int help_main(int argc, char **argv);
static int version_main(int argc, char **argv);

static const struct subcommand version_subcommand = {
    "version", version_main, "show the versions of pslite and its libraries", {"--version", "-V"}};
static const struct subcommand help_subcommand = {
    "help", help_main, "show this text, or a subcommand's options", {"--help", "-h"}};

static const struct subcommand *const subcommands[] = {
#define ADDRESS_OF(name) &name##_subcommand,
    SUBCOMMAND_LIST(ADDRESS_OF) ADDRESS_OF(version) ADDRESS_OF(help)};

#define SUBCOMMAND_COUNT (sizeof subcommands / sizeof subcommands[0])

static void print_usage(FILE *stream) {
  fputs("usage: pslite SUBCOMMAND [ARGUMENT...]\n\n", stream);
  for (size_t i = 0; i < SUBCOMMAND_COUNT; i++)
    fprintf(stream, "  %-10s%s\n", subcommands[i]->name, subcommands[i]->summary);
  fputs("\nTo try it: pslite run -s 1 -w 1 -- pslite-throughput\n", stream);
}

static bool is_named(const struct subcommand *subcommand, const char *word) {
  for (size_t i = 0; i < 2 && subcommand->aliases[i]; i++)
    if (strcmp(word, subcommand->aliases[i]) == 0)
      return true;
  return strcmp(word, subcommand->name) == 0;
}

static int dispatch(int argc, char **argv) {
  for (size_t i = 0; i < SUBCOMMAND_COUNT; i++)
    if (is_named(subcommands[i], argv[0]))
      return subcommands[i]->main(argc, argv);
  fprintf(stderr, "pslite: there is no subcommand \"%s\"\n", argv[0]);
  print_usage(stderr);
  return EXIT_USAGE;
}

static int help_main(int argc, char **argv) {
  if (argc > 1 && argv[1][0] != '-')
    return dispatch(2, (char *[]){argv[1], "--help", NULL});
  print_usage(stdout);
  return EXIT_SUCCESS;
}

static int version_main(int argc, char **argv) {
  (void)argc;
  (void)argv;
  char libraries[4096];
  pslite_describe_libraries(libraries, sizeof libraries);
  printf("pslite %s\n%s", pslite_version(), libraries);
  return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
  json_output_init();
  if (argc > 1)
    return dispatch(argc - 1, argv + 1);
  print_usage(stderr);
  return EXIT_USAGE;
}
