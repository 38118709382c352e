/* `pslite config`: the settings that a node started from here would have. */
#include "json_output.h"
#include "subcommands.h"

#include <pslite/inspect.h>

#include <getopt.h>
#include <stdbool.h>
#include <stdio.h>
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
  json_t *array; /* collects the settings for --json; NULL when they are printed as text */
};

/* Prints a setting's help, wrapped and indented. The text is Markdown, so backquotes are left out.
 */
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

static json_t *setting_to_json(const pslite_setting *setting) {
  json_t *object = json_object();
  add_json_member(object, "name", text_to_json(setting->name));
  add_json_member(object, "value", text_to_json(setting->value));
  add_json_member(object, "source", text_to_json(setting->source));
  add_json_member(object, "origin", text_to_json(setting->origin));
  add_json_member(object, "required", json_boolean(setting->required));
  add_json_member(object, "help", text_to_json(setting->help));
  add_json_member(object, "accepts", text_to_json(setting->accepts));
  return object;
}

static void list_setting(void *context, const pslite_setting *setting) {
  struct listing *listing = context;
  if (listing->only_changed && strcmp(setting->source, "default") == 0)
    return;
  if (listing->array)
    json_array_append_new(listing->array, setting_to_json(setting));
  else
    print_text(setting);
}

static int list_settings(bool only_changed, bool as_json) {
  struct listing listing = {.only_changed = only_changed, .array = as_json ? json_array() : NULL};
  if (pslite_inspect_settings(NULL, list_setting, &listing) != PSLITE_OK) {
    fprintf(stderr, "pslite config: %s\n", pslite_last_error());
    json_decref(listing.array);
    return EXIT_FAILURE;
  }
  if (as_json)
    print_json_line(listing.array);
  return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int config_main(int argc, char **argv) {
  static const struct option names[] = {{"changed", no_argument, NULL, 'c'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  bool only_changed = false, as_json = false;
  argv[0] = "pslite config"; /* for getopt's messages */
  int letter;
  while ((letter = getopt_long(argc, argv, "ch", names, NULL)) == 'c' || letter == 'j')
    *(letter == 'c' ? &only_changed : &as_json) = true;
  if (letter != -1 || optind < argc) {
    fputs(usage, letter == 'h' ? stdout : stderr);
    return letter == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
  }
  return list_settings(only_changed, as_json);
}

const struct subcommand config_subcommand = {
    "config", config_main, "list every setting with its value and its source", {NULL}};
