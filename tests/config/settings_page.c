/* Writes docs/settings.md from the table of settings, or checks that it is current. */
#include "config/table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REGENERATE "cmake --build build --target settings-page"

static const char introduction[] =
    "# Settings\n\n"
    "A node reads its settings once, at start, from the `NAME=value` strings in\n"
    "`pslite_options.settings` and then from the environment.\n\n"
    "- White space and quotes round a value are dropped, and an empty value means unset.\n"
    "- Words and units may be in any case. A switch takes `1`, `true`, `on` or `yes`, and their "
    "opposites.\n"
    "- A size is in bytes, or has `K`, `M`, `G` or `T`, with or without `B` or `iB`. All are "
    "powers of 1024.\n"
    "- A time is in seconds, or has `ms`, `s`, `m`, `h` or `d`. Sizes and times may have a decimal "
    "point.\n"
    "- Any other value stops the start with `PSLITE_BAD_SETTING`.\n"
    "- An unknown `PSLITE_*` name gets a warning. Names that start with `PSLITE_TEST_` are left to "
    "tests.\n"
    "- The variables of ps-lite, BytePS and launchers are listed under the setting that they give. "
    "The\n"
    "  setting's own name comes first, and then these in the order shown.\n";

static const struct {
  const char *title;
  const char *notes;
} sections[SECTION_COUNT] = {
    [SECTION_JOB] = {"The job", "Under `srun`, `mpirun` and `torchrun` the required settings "
                                "follow from the launcher: see\n[deployment](deployment.md).\n"},
    [SECTION_ADDRESSES] =
        {"Addresses",
         "A name that doesn't resolve is tried again until `PSLITE_START_TIMEOUT`. Of the settings "
         "above,\n"
         "the scheduler reads only `PSLITE_LISTEN_HOST`. By default:\n\n"
         "| `DMLC_PS_ROOT_URI` is | The scheduler listens on | Other nodes advertise |\n"
         "|---|---|---|\n"
         "| `localhost` or a loopback address | loopback | loopback |\n"
         "| a numeric address of the scheduler's host | that address | the address that routes "
         "there |\n"
         "| a service's address or name | all addresses | the address that routes there |\n"
         "| a name of the scheduler's host, `0.0.0.0` or `::` | all addresses | the address that "
         "routes there |\n\n"
         "\"All addresses\" means those of IPv4 and IPv6. In the last case, the nodes on the "
         "scheduler's host\n"
         "listen on all addresses too, and each peer connects to the one at which it reached the "
         "scheduler.\n"
         "So it doesn't matter what that host maps its own name to. `MASTER_ADDR=localhost` is "
         "treated alike,\n"
         "unless the launcher says that the launch is on one host. With `PSLITE_ALLOW_ANYONE`, a "
         "name that\n"
         "leads to one address of a network interface, or `localhost`, gives only that address.\n\n"
         "A link-local IPv6 address may have any host's scope or none. Where the scope names no "
         "interface of\n"
         "this host, the node takes `DMLC_INTERFACE` or else its only interface with such an "
         "address.\n\n"
         "A node whose `DMLC_NODE_HOST` is not an address of its host listens on `DMLC_INTERFACE`, "
         "or\n"
         "else on all addresses (on loopback, if the scheduler is there).\n"},
    [SECTION_VANS] = {"Vans, threads and memory", NULL},
    [SECTION_RDMA] = {"RDMA", NULL},
    [SECTION_TIMEOUTS] = {"Timeouts", NULL},
    [SECTION_ACCESS] = {"Who may join", NULL},
    [SECTION_LOG] = {"The log and the trace", NULL},
    [SECTION_INHERITED] = {"Other variables of ps-lite and BytePS", NULL},
};

static void print_default(FILE *page, const struct setting *setting) {
  if (setting->required)
    fputs("required", page);
  else if (setting->preset)
    fprintf(page, "`%s`%s", setting->preset, setting->preset_help ? ": " : "");
  else if (!setting->preset_help)
    fputs("unset", page);
  if (setting->preset_help)
    fputs(setting->preset_help, page);
}

static void print_settings(FILE *page, enum setting_section section) {
  fputs("\n| Setting | Default | Meaning | Accepts |\n|---|---|---|---|\n", page);
  for (const struct setting *setting = setting_table; setting < setting_table + setting_count;
       setting++)
    if (setting->section == section) {
      fprintf(page, "| `%s` | ", setting->name);
      print_default(page, setting);
      fprintf(page, " | %s | %s |\n", setting->help, setting_accepted(setting).text);
    }
}

static void print_aliases(FILE *page, enum setting_section section) {
  const char *heading = "\n| Variable | Gives | Meaning |\n|---|---|---|\n";
  for (const struct setting *setting = setting_table; setting < setting_table + setting_count;
       setting++)
    for (const struct setting_alias *alias = setting->aliases;
         setting->section == section && alias && alias->name; alias++) {
      fprintf(page, "%s| `%s` | `%s` | %s |\n", heading, alias->name, setting->name, alias->help);
      heading = "";
    }
}

static void print_page(FILE *page) {
  fputs(introduction, page);
  for (enum setting_section section = SECTION_JOB; section < SECTION_COUNT; section++) {
    fprintf(page, "\n## %s\n", sections[section].title);
    print_settings(page, section);
    print_aliases(page, section);
    if (sections[section].notes)
      fprintf(page, "\n%s", sections[section].notes);
  }
  fputs("\n## Changing this page\n\n"
        "It is generated from `src/config/table.c` by `tests/config/settings_page.c`. In a "
        "build\n"
        "configured with `-DPSLITE_BUILD_TESTS=ON`, run `" REGENERATE "`.\n",
        page);
}

static bool holds_page(FILE *file) {
  char *text = NULL;
  size_t size = 0;
  FILE *page = open_memstream(&text, &size);
  if (!page)
    return false;
  print_page(page);
  fclose(page);
  bool same = true;
  for (size_t i = 0; same && i <= size; i++)
    same = fgetc(file) == (i < size ? (unsigned char)text[i] : EOF);
  free(text);
  return same;
}

int main(int argc, char **argv) {
  bool writing = argc == 3 && strcmp(argv[1], "write") == 0;
  if (!writing && (argc != 3 || strcmp(argv[1], "check") != 0)) {
    fputs("usage: settings_page write|check FILE\n", stderr);
    return 2;
  }
  FILE *file = fopen(argv[2], writing ? "we" : "re");
  if (!file) {
    perror(argv[2]);
    return 1;
  }
  if (writing)
    print_page(file);
  bool current = writing || holds_page(file);
  if (!current)
    fprintf(stderr, "%s is stale. To regenerate it: " REGENERATE "\n", argv[2]);
  return fclose(file) == 0 && current ? 0 : 1;
}
