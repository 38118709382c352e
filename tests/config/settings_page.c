/* Writes docs/settings.md from the table of settings, or checks that it is current. */
#include "config/table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REGENERATE "cmake --build build --target settings-page"

static const char introduction[] =
    "# Settings\n\n"
    "A node reads its settings once, when it starts. It looks first at the `NAME=value`\n"
    "strings in `pslite_options.settings`, and then at its environment.\n"
    "[Concepts](concepts.md) explains the terms on this page, such as node, link and van.\n\n"
    "These rules apply to the value of every setting:\n\n"
    "- The node ignores white space and quotes around a value. An empty value means unset.\n"
    "- Words and units may be in upper or lower case.\n"
    "- To turn a setting on, use `1`, `true`, `on` or `yes`. To turn it off, use `0`,\n"
    "  `false`, `off` or `no`.\n"
    "- A size is a number of bytes. It may end in `K`, `M`, `G` or `T`, optionally followed\n"
    "  by `B` or `iB`. All of these units are powers of 1024.\n"
    "- A time is a number of seconds. It may end in the unit `ms`, `s`, `m`, `h` or `d`.\n"
    "- Sizes and times may have a decimal point.\n"
    "- If a setting does not accept its value, the start fails with `PSLITE_BAD_SETTING`.\n\n"
    "A node logs a warning for each `PSLITE_*` variable that it does not know. Names that\n"
    "start with `PSLITE_TEST_` are reserved for tests, and cause no warning.\n\n"
    "Some settings can also come from another variable, such as one of ps-lite, BytePS or a\n"
    "launcher. Those variables are in a second table in each section. A setting's own name\n"
    "takes precedence. After that, the first variable in the table that is set applies.\n";

static const struct {
  const char *title;
  const char *notes;
} sections[SECTION_COUNT] = {
    [SECTION_JOB] =
        {"The job",
         "Under the launchers `srun`, `mpirun` and `torchrun`, a node derives the required\n"
         "settings from the launcher's variables. See [Deployment](deployment.md).\n"},
    [SECTION_ADDRESSES] =
        {"Addresses",
         "If a host name does not resolve, the node tries again until `PSLITE_START_TIMEOUT`\n"
         "has passed. Of the settings in this section, the scheduler reads only\n"
         "`PSLITE_LISTEN_HOST`, and a [list](rails.md) in `DMLC_INTERFACE`.\n\n"
         "If you set none of them, the addresses depend on `DMLC_PS_ROOT_URI`. In this table,\n"
         "\"all addresses\" includes both IPv4 and IPv6.\n\n"
         "| `DMLC_PS_ROOT_URI` is | The scheduler listens on | Every other node advertises |\n"
         "|---|---|---|\n"
         "| `localhost` or a loopback address | loopback | loopback |\n"
         "| a numeric address of the scheduler's host | that address | its own address on the "
         "route to the scheduler |\n"
         "| the address or name of a service that forwards to the scheduler | all addresses | its "
         "own address on the route to the scheduler |\n"
         "| a name of the scheduler's host, `0.0.0.0` or `::` | all addresses | its own address on "
         "the route to the scheduler |\n\n"
         "In the case of the last row, the other nodes on the scheduler's host also listen on all\n"
         "addresses. To reach one of those nodes, a peer uses the address at which it reached the\n"
         "scheduler. It therefore does not matter how the scheduler's host resolves its own "
         "name.\n\n"
         "`MASTER_ADDR=localhost` works like the last row too, unless the launcher reports that\n"
         "the whole launch is on one host.\n\n"
         "A job with `PSLITE_ALLOW_ANYONE` listens on fewer addresses. If the scheduler's name is\n"
         "`localhost`, or resolves to one address of a network interface, the scheduler listens\n"
         "only on that address.\n\n"
         "A link-local IPv6 address may carry the scope (the interface name) of any host, or no\n"
         "scope. If the scope is not an interface of this host, the node uses `DMLC_INTERFACE`.\n"
         "If that is unset, the node uses its only interface that has a link-local address.\n\n"
         "If `DMLC_NODE_HOST` is not an address of the node's own host, the node listens on\n"
         "`DMLC_INTERFACE`. If that is unset, the node listens on all addresses, or only on\n"
         "loopback if the scheduler's address is a loopback address.\n"},
    [SECTION_VANS] =
        {"Vans, threads and memory",
         "The default `PSLITE_WINDOW` on the `zmq` van is 8 MiB if two conditions hold. The node\n"
         "must have at most 16 links, and `PSLITE_HOLD_LIMIT` must be at least 32 MiB for each\n"
         "link. [Memory](memory.md) explains the pool and the hold limit.\n"
         "\n"
         "A **long path** is one whose round trip is 2 ms or more. There, the window of a `tcp` "
         "or\n"
         "`zmq` link grows to twice the bytes that the link has carried in one round trip. It "
         "grows\n"
         "to at most 64 MiB, and to at most a quarter of `PSLITE_HOLD_LIMIT` divided by the "
         "node's\n"
         "number of links. It does not grow if either end has set `PSLITE_WINDOW`.\n"
         "\n"
         "The kernel's socket buffers also limit the bytes in flight, usually to 4 MiB. On a long\n"
         "path, pslite enlarges the send buffer: fully if the process has `CAP_NET_ADMIN`, and\n"
         "otherwise up to twice `net.core.wmem_max`. A node warns once if the buffers hold a link\n"
         "back. To lift their limits, run this on both hosts:\n"
         "\n"
         "```sh\n"
         "sysctl net.ipv4.tcp_wmem='4096 16384 67108864' net.ipv4.tcp_rmem='4096 131072 67108864'\n"
         "```\n"},
    [SECTION_RDMA] = {"RDMA", NULL},
    [SECTION_TIMEOUTS] = {"Timeouts", NULL},
    [SECTION_ACCESS] = {"Who may join",
                        "[Security](security.md) explains the token, the job id and encryption.\n"},
    [SECTION_LOG] =
        {"The log and the trace",
         "[Monitoring](monitoring.md) describes the levels of the log and the trace file.\n"},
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
  const char *heading = "\n| Variable | Sets | Notes |\n|---|---|---|\n";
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
        "This page is generated, so do not edit it. Its text comes from\n"
        "`src/config/table.c` and `tests/config/settings_page.c`. After you change those\n"
        "files, run this command in a build that was configured with `-DPSLITE_BUILD_TESTS=ON`:\n"
        "`" REGENERATE "`.\n",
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
