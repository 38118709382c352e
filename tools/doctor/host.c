/* Shows the library's examination of this host as it goes, so that a driver that hangs shows too.
 */
#include "doctor/doctor.h"
#include "json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LABEL_WIDTH 12

struct page {
  struct json json;
  bool in_object, in_list;
  bool is_labelled; /* the topic's name has been shown */
  bool has_facts;
};

static void show_text(void *context, const pslite_fact *fact) {
  struct page *page = context;
  page->has_facts = true;
  if (fact->kind == PSLITE_FACT_TOPIC || fact->kind == PSLITE_FACT_LIST)
    page->is_labelled = false;
  else if (fact->kind != PSLITE_FACT_ITEM)
    return;
  if (!fact->text)
    return;
  char label[LABEL_WIDTH];
  snprintf(label, sizeof label, "%s", page->is_labelled ? "" : fact->name);
  for (char *underscore; (underscore = strchr(label, '_'));)
    *underscore = ' ';
  page->is_labelled = true;
  printf("%-*s", LABEL_WIDTH, label);
  print_indented(fact->text, LABEL_WIDTH);
  putchar('\n');
  fflush(stdout);
}

static void close_heading(struct page *page, bool list_too) {
  if (page->in_object)
    json_close(&page->json, '}');
  if (page->in_list && list_too)
    json_close(&page->json, ']');
  page->in_object = false;
  page->in_list &= !list_too;
}

static void show_json(void *context, const pslite_fact *fact) {
  struct page *page = context;
  struct json *json = &page->json;
  if (!page->has_facts)
    json_open(json, NULL, '{');
  page->has_facts = true;
  switch (fact->kind) {
  case PSLITE_FACT_LIST:
    close_heading(page, true);
    json_open(json, fact->name, '[');
    page->in_list = true;
    break;
  case PSLITE_FACT_TOPIC:
  case PSLITE_FACT_ITEM:
    close_heading(page, fact->kind == PSLITE_FACT_TOPIC);
    json_open(json, page->in_list ? NULL : fact->name, '{');
    page->in_object = true;
    break;
  case PSLITE_FACT_TEXT:
    json_text(json, fact->name, fact->text);
    break;
  case PSLITE_FACT_NUMBER:
    if (fabs(fact->number) < 0x1p63 && fact->number == floor(fact->number))
      json_integer(json, fact->name, (int64_t)fact->number);
    else
      json_real(json, fact->name, fact->number);
    break;
  case PSLITE_FACT_BOOLEAN:
    json_boolean(json, fact->name, fact->number != 0);
    break;
  }
}

int examine_host(const char *const *settings, bool as_json) {
  struct page page = {.json = {.stream = stdout}};
  pslite_options options = {.struct_size = sizeof options, .settings = settings};
  pslite_status status = pslite_examine(&options, as_json ? show_json : show_text, &page);
  if (!page.has_facts) {
    fprintf(stderr, "pslite doctor: %s\n", pslite_last_error());
  } else if (as_json) {
    close_heading(&page, true);
    json_close(&page.json, '}');
    putchar('\n');
  }
  return status == PSLITE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
