/* Prints the matrix of pairs, as text or as JSON. */
#include "doctor/doctor.h"
#include "json_output.h"

#include <stdio.h>

#define COLUMNS 3
#define CELL_WIDTH 29
#define LABEL_WIDTH 14

void print_indented(const char *text, int indent) {
  for (; *text; text++) {
    if (*text == '\n')
      printf("\n%*s", indent, "");
    else
      putchar((unsigned char)*text < ' ' || *text == 0x7f ? '?' : *text);
  }
}

static size_t index_of(const struct matrix *matrix, int worker, int server) {
  return (size_t)worker * (size_t)matrix->server_count + (size_t)server;
}

static void print_cell(const struct matrix *matrix, size_t index, int width) {
  const struct pair *pair = &matrix->pairs[index];
  enum outlier outlier = matrix->outliers[index];
  char cell[128];
  if (outlier == OUTLIER_FAILED)
    snprintf(cell, sizeof cell, "%-4s FAILED *", pair->van[0] ? pair->van : "-");
  else
    snprintf(cell, sizeof cell, "%-4s %6.1f us %6.*f Gbps%s", pair->van, pair->latency_us,
             pair->gbps < 1 ? 3 : 1, pair->gbps, outlier == OUTLIER_NONE ? "" : " *");
  printf(" %-*s", width, cell);
}

static void print_block(const struct matrix *matrix, int first, int end) {
  printf("%*s", LABEL_WIDTH, "");
  for (int server = first; server < end; server++)
    printf(" server %-*d", server + 1 < end ? CELL_WIDTH - 7 : 0, server);
  for (int worker = 0; worker < matrix->worker_count; worker++) {
    printf("\nworker %-*d", LABEL_WIDTH - 7, worker);
    for (int server = first; server < end; server++)
      print_cell(matrix, index_of(matrix, worker, server), server + 1 < end ? CELL_WIDTH : 0);
  }
  puts("\n");
}

static void print_nodes(const struct matrix *matrix, unsigned role) {
  bool is_worker = role == PSLITE_WORKER;
  for (int rank = 0; rank < (is_worker ? matrix->worker_count : matrix->server_count); rank++) {
    const struct matrix_node *entry = &(is_worker ? matrix->workers : matrix->servers)[rank];
    bool is_outlier = matrix_node_is_outlier(matrix, role, rank);
    if (!is_outlier && !entry->note[0])
      continue;
    printf("%s %d at ", is_worker ? "worker" : "server", rank);
    print_indented(entry->address, 0);
    fputs(is_outlier ? " is the odd one out" : "", stdout);
    fputs(entry->note[0] ? ": " : ": run `pslite doctor --alone` there", stdout);
    print_indented(entry->note, 0);
    putchar('\n');
  }
}

void matrix_print_text(const struct matrix *matrix) {
  for (int first = 0; first < matrix->server_count; first += COLUMNS)
    print_block(matrix, first,
                first + COLUMNS < matrix->server_count ? first + COLUMNS : matrix->server_count);
  size_t counts[OUTLIER_FAILED + 1] = {0}, total = index_of(matrix, matrix->worker_count, 0);
  for (size_t i = 0; i < total; i++)
    counts[matrix->outliers[i]]++;
  if (counts[OUTLIER_NONE] == total)
    printf("Every pair works (%zu in all), and none stands out.\n", total);
  else
    printf("* Of %zu pairs, %zu failed, %zu took a slower van, %zu had low bandwidth and %zu high "
           "latency.\n",
           total, counts[OUTLIER_FAILED], counts[OUTLIER_VAN], counts[OUTLIER_BANDWIDTH],
           counts[OUTLIER_LATENCY]);
  print_nodes(matrix, PSLITE_SERVER);
  print_nodes(matrix, PSLITE_WORKER);
}

static json_t *nodes_to_json(const struct matrix *matrix, unsigned role) {
  bool is_worker = role == PSLITE_WORKER;
  json_t *array = json_array();
  for (int rank = 0; rank < (is_worker ? matrix->worker_count : matrix->server_count); rank++) {
    const struct matrix_node *entry = &(is_worker ? matrix->workers : matrix->servers)[rank];
    json_t *object = json_object();
    add_json_member(object, "host", text_to_json(entry->address));
    add_json_member(object, "odd", json_boolean(matrix_node_is_outlier(matrix, role, rank)));
    add_json_member(object, "note", text_to_json(entry->note[0] ? entry->note : NULL));
    json_array_append_new(array, object);
  }
  return array;
}

static json_t *pair_to_json(const struct matrix *matrix, int worker, int server) {
  static const char *const outlier_names[] = {NULL, "latency", "bandwidth", "van", "failed"};
  size_t index = index_of(matrix, worker, server);
  const struct pair *pair = &matrix->pairs[index];
  json_t *object = json_object();
  add_json_member(object, "worker", json_integer(worker));
  add_json_member(object, "server", json_integer(server));
  add_json_member(object, "van", text_to_json(pair->van[0] ? pair->van : NULL));
  add_json_member(object, "latency_us", number_to_json(pair->latency_us));
  add_json_member(object, "gbps", number_to_json(pair->gbps));
  add_json_member(object, "odd", text_to_json(outlier_names[matrix->outliers[index]]));
  return object;
}

void matrix_print_json(const struct matrix *matrix) {
  json_t *pairs = json_array();
  for (int worker = 0; worker < matrix->worker_count; worker++)
    for (int server = 0; server < matrix->server_count; server++)
      json_array_append_new(pairs, pair_to_json(matrix, worker, server));
  json_t *document = json_object();
  add_json_member(document, "servers", nodes_to_json(matrix, PSLITE_SERVER));
  add_json_member(document, "workers", nodes_to_json(matrix, PSLITE_WORKER));
  add_json_member(document, "pairs", pairs);
  print_json_line(document);
}
