/* `pslite config`: the settings that a node started from here would have. */
#include "json.h"
#include "subcommands.h"

#include <pslite/inspect.h>

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#define WIDTH 100
#define INDENT 4

static const char usage[] =
    "usage: pslite config [--changed] [--json]\n"
    "\n"
    "Lists every setting with the value that a node started from here would have, where that\n"
    "comes from, and what it is for. A token is never shown. Exits with 1 if a value is wrong.\n"
    "\n"
    "  -c, --changed   only the settings that are not at their defaults\n"
    "      --json      an array, for scripts\n";

struct listing {
  bool only_changed;
  bool is_json;
  struct json json;
};

/* The help is written for the reference page, with backquotes round code. */
static void print_help(const char *help) {
  size_t column = WIDTH;
  for (const char *word = help; *word; word += strspn(word, " ")) {
    size_t length = strcspn(word, " ");
    if (column + 1 + length > WIDTH)
      column = (size_t)printf("\n%*s", INDENT - 1, "") - 1;
    column += 1 + length;
    putchar(' ');
    for (; length > 0; length--, word++)
      if (*word != '`')
        putchar(*word);
  }
  putchar('\n');
}

static void print_text(const pslite_setting *setting) {
  bool is_missing = setting->required && !*setting->value;
  printf("%s=%s  (%s", setting->name, setting->value,
         is_missing ? "required, and not set" : setting->source);
  if (setting->origin || setting->meaning)
    printf(": %s", setting->origin ? setting->origin : setting->meaning);
  putchar(')');
  print_help(setting->help);
}

static void print_json(struct json *json, const pslite_setting *setting) {
  json_open(json, NULL, '{');
  json_text(json, "name", setting->name);
  json_text(json, "value", setting->value);
  json_text(json, "source", setting->source);
  json_text(json, "origin", setting->origin);
  json_boolean(json, "required", setting->required);
  json_text(json, "help", setting->help);
  json_text(json, "accepts", setting->accepts);
  json_close(json, '}');
}

static void visit(void *context, const pslite_setting *setting) {
  struct listing *listing = context;
  if (listing->is_json && !listing->json.stream) {
    listing->json.stream = stdout;
    json_open(&listing->json, NULL, '[');
  }
  if (listing->only_changed && strcmp(setting->source, "default") == 0)
    return;
  if (listing->is_json)
    print_json(&listing->json, setting);
  else
    print_text(setting);
}

static int config_main(int argc, char **argv) {
  static const struct option names[] = {{"changed", no_argument, NULL, 'c'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  struct listing listing = {0};
  argv[0] = "pslite config"; /* for getopt's messages */
  int letter;
  while ((letter = getopt_long(argc, argv, "ch", names, NULL)) == 'c' || letter == 'j')
    *(letter == 'c' ? &listing.only_changed : &listing.is_json) = true;
  if (letter != -1 || optind < argc) {
    fputs(usage, letter == 'h' ? stdout : stderr);
    return letter == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
  }
  if (pslite_inspect_settings(NULL, visit, &listing) != PSLITE_OK) {
    fprintf(stderr, "pslite config: %s\n", pslite_last_error());
    return EXIT_FAILURE;
  }
  if (listing.is_json) {
    json_close(&listing.json, ']');
    putchar('\n');
  }
  return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct subcommand config_subcommand = {
    "config", config_main, "list every setting with its value and its source", {NULL}};
