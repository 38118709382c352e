/* `pslite doctor` outside a job: prints the facts that pslite_examine finds about this host. */
#include "doctor/two_hosts.h"
#include "json_output.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LABEL_WIDTH 12

struct output {
  bool has_facts;
  bool is_label_printed; /* in text, only the first line of a topic or a list has its name */
  json_t *document;      /* owns the next two */
  json_t *list;          /* the latest list */
  json_t *object;        /* the latest topic or item, to which values are added */
};

/* Each fact is printed at once, so that the user can see where a driver hangs. */
static void print_fact(void *context, const pslite_fact *fact) {
  struct output *output = context;
  output->has_facts = true;
  if (fact->kind == PSLITE_FACT_TOPIC || fact->kind == PSLITE_FACT_LIST)
    output->is_label_printed = false;
  else if (fact->kind != PSLITE_FACT_ITEM)
    return;
  if (!fact->text)
    return;
  char label[LABEL_WIDTH];
  snprintf(label, sizeof label, "%s", output->is_label_printed ? "" : fact->name);
  for (char *underscore; (underscore = strchr(label, '_'));)
    *underscore = ' ';
  output->is_label_printed = true;
  printf("%-*s", LABEL_WIDTH, label);
  print_indented(fact->text, LABEL_WIDTH);
  putchar('\n');
  fflush(stdout);
}

static void add_fact_to_json(void *context, const pslite_fact *fact) {
  struct output *output = context;
  output->has_facts = true;
  switch (fact->kind) {
  case PSLITE_FACT_TOPIC:
    output->object = json_object();
    add_json_member(output->document, fact->name, output->object);
    break;
  case PSLITE_FACT_LIST:
    output->list = json_array();
    add_json_member(output->document, fact->name, output->list);
    break;
  case PSLITE_FACT_ITEM:
    output->object = json_object();
    json_array_append_new(output->list, output->object);
    break;
  case PSLITE_FACT_TEXT:
    add_json_member(output->object, fact->name, text_to_json(fact->text));
    break;
  case PSLITE_FACT_NUMBER:
    add_json_member(output->object, fact->name, number_to_json(fact->number));
    break;
  case PSLITE_FACT_BOOLEAN:
    add_json_member(output->object, fact->name, json_boolean(fact->number != 0));
    break;
  }
}

int examine_host(const char *const *settings, bool as_json) {
  struct output output = {.document = as_json ? json_object() : NULL};
  pslite_options options = {.struct_size = sizeof options, .settings = settings};
  pslite_status status = pslite_examine(&options, as_json ? add_fact_to_json : print_fact, &output);
  if (!output.has_facts) {
    fprintf(stderr, "pslite doctor: %s\n", pslite_last_error());
    json_decref(output.document);
  } else if (as_json) {
    print_json_line(output.document);
  }
  return status == PSLITE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

struct findings {
  struct output output;
  char heading[LABEL_WIDTH];       /* the name of the latest one */
  char van[VAN_CAPACITY];          /* of the latest item */
  char interfaces[WORDS_CAPACITY]; /* DMLC_INTERFACE between commas, if it lists several */
  char vans[128], rails[WORDS_CAPACITY];
  bool has_gpu, has_provider;
};

/* A van that fails is tried too, so that the check fails. shm cannot join two hosts, and fabric is
 * tried only where a job would load libfabric. */
static void note_van(struct findings *findings, const char *outcome) {
  const char *van = findings->van;
  size_t length = strlen(findings->vans);
  bool is_unwanted =
      strcmp(van, "fabric") == 0 && strcmp(outcome, "untried") == 0 && !findings->has_provider;
  if (strcmp(outcome, "absent") != 0 && strcmp(van, "shm") != 0 && !is_unwanted)
    (void)snprintf(findings->vans + length, sizeof findings->vans - length, " %s", van);
}

/* A name with a space is no interface's, but must stay one word to fail as such. */
static void note_rail(struct findings *findings, const char *van, const char *name) {
  char *word = findings->rails + strlen(findings->rails);
  size_t room = sizeof findings->rails - (size_t)(word - findings->rails);
  (void)snprintf(word, room, " %s/%.*s", van, (int)strcspn(name, ","), name);
  while (*word && *++word)
    *word = (unsigned char)*word <= ' ' ? '?' : *word;
}

/* tcp tries every name, so that one which is missing fails too. */
static void note_interfaces(struct findings *findings, const char *list) {
  (void)snprintf(findings->interfaces, sizeof findings->interfaces, ",%s,", list);
  for (const char *name = list; name; name = strchr(name, ',') ? strchr(name, ',') + 1 : NULL)
    note_rail(findings, "tcp", name);
}

static void note_text(struct findings *findings, const char *name, const char *text) {
  char path[64], between_commas[64];
  (void)snprintf(path, sizeof path, "%s.%s", findings->heading, name);
  (void)snprintf(between_commas, sizeof between_commas, ",%s,", text);
  if (strcmp(path, "settings.DMLC_INTERFACE") == 0 && strchr(text, ','))
    note_interfaces(findings, text);
  else if (strcmp(path, "vans.name") == 0 || strcmp(path, "rails.van") == 0)
    (void)snprintf(findings->van, sizeof findings->van, "%s", text);
  else if (strcmp(path, "vans.outcome") == 0)
    note_van(findings, text);
  else if (strcmp(path, "rails.interface") == 0 && strcmp(findings->van, "rdma") == 0 &&
           strstr(findings->interfaces, between_commas))
    note_rail(findings, "rdma", text);
}

static void print_and_note_fact(void *context, const pslite_fact *fact) {
  struct findings *findings = context;
  print_fact(&findings->output, fact);
  if (fact->kind <= PSLITE_FACT_ITEM)
    (void)snprintf(findings->heading, sizeof findings->heading, "%s", fact->name);
  findings->has_gpu |= fact->kind == PSLITE_FACT_ITEM && strcmp(fact->name, "gpus") == 0;
  findings->has_provider |= fact->kind == PSLITE_FACT_ITEM && strcmp(fact->name, "providers") == 0;
  if (fact->kind == PSLITE_FACT_TEXT && fact->text)
    note_text(findings, fact->name, fact->text);
}

int examine_for_two_hosts(void) {
  struct findings findings = {0};
  pslite_status status = pslite_examine(NULL, print_and_note_fact, &findings);
  if (!findings.output.has_facts)
    printf("FAILED: %s\n", pslite_last_error());
  printf(TO_TRY_LABEL "%s%s%s\n", findings.vans, findings.rails,
         findings.has_gpu ? " " GPU_WORD : "");
  return status == PSLITE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
