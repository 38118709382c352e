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
  bool is_in_vans; /* the latest heading belongs to that list */
  char van[VAN_CAPACITY], vans[128];
  bool has_gpu;
};

/* A van that fails is tried too, so that the check fails. shm cannot join two hosts. */
static void print_and_note_fact(void *context, const pslite_fact *fact) {
  struct findings *findings = context;
  print_fact(&findings->output, fact);
  if (fact->kind <= PSLITE_FACT_ITEM)
    findings->is_in_vans = strcmp(fact->name, "vans") == 0;
  findings->has_gpu |= fact->kind == PSLITE_FACT_ITEM && strcmp(fact->name, "gpus") == 0;
  if (!findings->is_in_vans || fact->kind != PSLITE_FACT_TEXT || !fact->text)
    return;
  size_t length = strlen(findings->vans);
  if (strcmp(fact->name, "name") == 0)
    (void)snprintf(findings->van, sizeof findings->van, "%s", fact->text);
  else if (strcmp(fact->name, "outcome") == 0 && strcmp(fact->text, "absent") != 0 &&
           strcmp(findings->van, "shm") != 0)
    (void)snprintf(findings->vans + length, sizeof findings->vans - length, " %s", findings->van);
}

int examine_for_two_hosts(void) {
  struct findings findings = {0};
  pslite_status status = pslite_examine(NULL, print_and_note_fact, &findings);
  if (!findings.output.has_facts)
    printf("FAILED: %s\n", pslite_last_error());
  printf(TO_TRY_LABEL "%s%s\n", findings.vans, findings.has_gpu ? " " GPU_WORD : "");
  return status == PSLITE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
