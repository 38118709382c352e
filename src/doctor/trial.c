#include "doctor/trial.h"

#include "base/text.h"
#include "doctor/dry_run.h"
#include "net/local.h"
#include "pslite/pslite.h"
#include "van/fabric/describe.h"
#include "van/verbs/describe.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VALUE_SIZE MIB
#define TRIAL_TIMEOUT 60 /* seconds */
#define TOKEN_SIZE 16
#define AMPLE_PINNING GIB

static pslite_status begin_alone(const struct settings *settings, const struct hosts *hosts,
                                 const struct van_ops *van, struct dry_run **dry_run,
                                 struct error *error) {
  struct settings alone = *settings;
  alone.server_count = alone.worker_count = alone.threads = 1;
  alone.pool_size = 0;
  alone.encrypt = false;
  explicit_bzero(alone.token, sizeof alone.token);
  alone.vans.count = 1;
  snprintf(alone.vans.names[0], sizeof alone.vans.names[0], "%s", van->name);
  return dry_run_begin(&alone, hosts, JOINT, dry_run, error);
}

/* Finds out how much memory the RDMA device can register. If RDMA does not open, `survey` stays
 * empty, and the van's trial reports the cause. */
static void report_pinning(struct report *report, const struct settings *settings,
                           const struct hosts *hosts, struct rdma_survey *survey) {
  struct dry_run *dry_run = NULL;
  struct error ignored = {0};
  if (begin_alone(settings, hosts, van_named("rdma"), &dry_run, &ignored) == PSLITE_OK) {
    struct van_config config = {.settings = &dry_run->settings,
                                .hosts = hosts,
                                .log = dry_run->log,
                                .memory = dry_run->memory};
    rdma_survey_device(&config, AMPLE_PINNING, survey);
  }
  dry_run_end(dry_run);
  bool is_ample = survey->registered >= AMPLE_PINNING;
  if (survey->device[0])
    report_heading(report, PSLITE_FACT_TOPIC, "pinning", "%s registered %s%s", survey->device,
                   size_text(survey->registered).text,
                   is_ample ? "; more was not tried" : ", and refused more");
  else
    report_heading(report, PSLITE_FACT_TOPIC, "pinning", "not tried: no RDMA device is usable");
  report_text(report, "device", survey->device);
  report_number(report, "registered_bytes", survey->device[0] ? survey->registered : SIZE_MAX);
  report_boolean(report, "refused_more", survey->device[0] && !is_ample);
}

static enum outcome open_both_ends(const struct settings *settings, const struct van_ops *van,
                                   struct error *error) {
  struct dry_run *dry_run = NULL;
  pslite_status status = begin_alone(settings, &dry_run_loopback, van, &dry_run, error);
  if (status == PSLITE_OK)
    status = dry_run_open(dry_run, 0, NULL, error);
  enum outcome outcome = status == PSLITE_UNAVAILABLE ? OUTCOME_ABSENT : OUTCOME_CLOSED;
  if (status == PSLITE_OK) {
    struct van_address own;
    const char *text = dry_run->endpoints[0]->address;
    status = van_address_parse(van, text, NULL, &own)
                 ? dry_run_open(dry_run, 0, &own, error)
                 : FAIL(error, PSLITE_INVALID, "it cannot read its own address, %s", text);
    outcome = status == PSLITE_OK ? OUTCOME_WORKS : OUTCOME_UNTRIED;
  }
  dry_run_end(dry_run);
  return outcome;
}

/* Returns the status of a public call that has just returned, and copies its message. */
static pslite_status take_message(pslite_status status, struct error *error) {
  return status == PSLITE_OK ? status : FAIL(error, status, "%s", pslite_last_error());
}

static pslite_status hold_port(int *holder, int *port, struct error *error) {
  int number = net_hold_port(dry_run_loopback.scheduler, port, holder);
  return number ? FAIL_ERRNO(error, number, "can't find a free port on 127.0.0.1") : PSLITE_OK;
}

/* Starts the trial's node. It has a token of its own, and takes only those of the caller's settings
 * that affect a link. It tries GPUDirect at any distance, which rails_report judges. */
static pslite_status start_node(const struct settings *settings, const struct van_ops *van,
                                int port, pslite_node **node, struct error *error) {
  unsigned char secret[TOKEN_SIZE];
  char token[2 * TOKEN_SIZE + 1];
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "libsodium cannot start");
  randombytes_buf(secret, sizeof secret);
  sodium_bin2hex(token, sizeof token, secret, sizeof secret);
  char made[11][2 * SETTING_TEXT_CAPACITY];
  size_t size = sizeof made[0];
  snprintf(made[0], size, "DMLC_PS_ROOT_PORT=%d", port);
  snprintf(made[1], size, "PSLITE_TOKEN=%s", token);
  snprintf(made[2], size, "PSLITE_VAN=%s", van->name);
  snprintf(made[3], size, "PSLITE_ENCRYPT=%d", settings->encrypt && van->can_encrypt);
  snprintf(made[4], size, "PSLITE_RDMA_DEVICE=%s", settings->rdma_device);
  snprintf(made[5], size, "PSLITE_RDMA_PORT=%d", settings->rdma_port);
  snprintf(made[6], size, "PSLITE_RDMA_TRAFFIC_CLASS=%d", settings->rdma_traffic_class);
  snprintf(made[7], size, "PSLITE_RDMA_ACK_TIMEOUT=%d", settings->rdma_ack_timeout);
  snprintf(made[8], size, "PSLITE_START_TIMEOUT=%d", TRIAL_TIMEOUT);
  snprintf(made[9], size, "PSLITE_RDMA_SRQ=%d", settings->rdma_srq);
  snprintf(made[10], size, "PSLITE_RDMA_RELAXED_ORDERING=%d", settings->rdma_relaxed_ordering);
  const char *list[COUNT_OF(made) + 8] = {"DMLC_ROLE=joint",          "DMLC_NUM_SERVER=1",
                                          "DMLC_NUM_WORKER=1",        "DMLC_PS_ROOT_URI=127.0.0.1",
                                          "PSLITE_EMBED_SCHEDULER=1", "PSLITE_RANK=0",
                                          "PSLITE_GPU_DIRECT_FAR=1"};
  for (size_t i = 0; i < COUNT_OF(made); i++)
    list[7 + i] = made[i];
  pslite_options options = {.struct_size = sizeof options,
                            .settings = list,
                            .log = dry_run_discard_log,
                            .flags = PSLITE_IGNORE_ENVIRONMENT};
  return take_message(pslite_start(&options, node), error);
}

static void echo(void *context, pslite_request *request) {
  (void)context;
  pslite_answer answer = {
      .struct_size = sizeof answer, .values = request->values, .values_size = request->values_size};
  pslite_reply(request, &answer);
}

/* `values` has room for the value and for its echo. */
static pslite_status exchange(pslite_node *node, char *values, struct error *error) {
  static const uint64_t key = 0;
  static const unsigned char seed[randombytes_SEEDBYTES];
  randombytes_buf_deterministic(values, VALUE_SIZE, seed);
  pslite_server_options serving = {.struct_size = sizeof serving, .handle = echo};
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &key,
                              .key_count = 1,
                              .values = values,
                              .values_size = VALUE_SIZE,
                              .out = values + VALUE_SIZE,
                              .out_size = VALUE_SIZE,
                              .deadline = TRIAL_TIMEOUT};
  pslite_worker *worker = NULL;
  pslite_status status = pslite_serve(node, &serving);
  if (status == PSLITE_OK)
    status = pslite_worker_open(node, NULL, &worker);
  if (status == PSLITE_OK)
    status = pslite_push_pull(worker, &transfer, NULL);
  if (status == PSLITE_OK)
    status = pslite_wait_all(worker, PSLITE_FOREVER);
  if (status == PSLITE_OK && memcmp(values, transfer.out, VALUE_SIZE) != 0)
    return FAIL(error, PSLITE_PROTOCOL, "a value came back changed");
  return take_message(status, error);
}

static void conclude(struct trial *trial, enum outcome outcome, const struct error *error) {
  trial->outcome = outcome;
  snprintf(trial->reason, sizeof trial->reason, "%s", outcome == OUTCOME_WORKS ? "" : error->text);
}

static void transfer_on(const struct settings *settings, const struct van_ops *van,
                        struct gpus *gpus, struct trial *trial) {
  int holder = -1, port = 0;
  pslite_node *node = NULL;
  struct error error = {0};
  char *values = calloc(2, VALUE_SIZE);
  pslite_status status = values ? hold_port(&holder, &port, &error)
                                : FAIL(&error, PSLITE_NO_MEMORY, "no memory for a value");
  if (status == PSLITE_OK)
    status = start_node(settings, van, port, &node, &error);
  if (status == PSLITE_OK) {
    conclude(trial, exchange(node, values, &error) == PSLITE_OK ? OUTCOME_WORKS : OUTCOME_FAILS,
             &error);
    if (trial->outcome == OUTCOME_WORKS && (van->reach & REGION_PINNED) &&
        settings->gpu_direct != GPU_DIRECT_OFF)
      gpus_try_rdma(gpus, node);
    pslite_leave(node, NULL);
  } else {
    conclude(trial, status == PSLITE_UNAVAILABLE ? OUTCOME_UNLINKED : OUTCOME_UNTRIED, &error);
  }
  if (holder >= 0)
    close(holder);
  free(values);
}

static void report_trial(struct report *report, const struct settings *settings,
                         const struct van_ops *van, const struct trial *trial) {
  static const struct {
    const char *name, *phrase;
  } outcomes[] = {[OUTCOME_WORKS] = {"works", "works (1 MiB went there and back)"},
                  [OUTCOME_UNTRIED] = {"untried", "opens, but no transfer could be tried: "},
                  [OUTCOME_UNWANTED] = {"untried", ""},
                  [OUTCOME_ABSENT] = {"absent", ""},
                  [OUTCOME_CLOSED] = {"fails", "does not open: "},
                  [OUTCOME_UNLINKED] = {"fails", "opens, but makes no link: "},
                  [OUTCOME_FAILS] = {"fails", "makes a link, but the transfer failed: "}};
  bool is_listed = !settings->vans.count || settings_van_index(&settings->vans, van->name) >= 0;
  report_heading(report, PSLITE_FACT_ITEM, "vans", "%s%s: %s%.*s", van->name,
                 is_listed ? "" : " (not in PSLITE_VAN)", outcomes[trial->outcome].phrase,
                 (int)strcspn(trial->reason, "\n"), trial->reason);
  report_text(report, "name", van->name);
  report_boolean(report, "listed", is_listed);
  report_text(report, "outcome", outcomes[trial->outcome].name);
  report_text(report, "reason", trial->reason);
  /* A van that does not open needs no finding here, because the forecast reports it. */
  if (is_listed && trial->outcome >= OUTCOME_UNLINKED)
    report_finding(report, "%s %s%s", van->name, outcomes[trial->outcome].phrase, trial->reason);
}

void trials_run(struct report *report, const struct settings *settings, const struct hosts *hosts,
                struct gpus *gpus, struct trials *trials) {
  struct rdma_survey survey = {0};
  report_pinning(report, settings, hosts, &survey);
  /* The trials run on loopback, which could select another RDMA device than the job's. So the job's
   * device is named explicitly. */
  struct settings chosen = *settings;
  explicit_bzero(chosen.token, sizeof chosen.token);
  if (survey.device[0])
    snprintf(chosen.rdma_device, sizeof chosen.rdma_device, "%s", survey.device);
  report_list(report, "vans", 1, NULL);
  for (size_t i = 0; van_table[i]; i++) {
    struct trial *trial = &trials->vans[i];
    struct error error = {0};
    /* Loading libfabric takes a second, so that van is tried only if the job may use it. */
    if (van_table[i] == van_named("fabric") && !fabric_is_wanted(settings))
      conclude(trial, OUTCOME_UNWANTED,
               &(struct error){"not tried; PSLITE_VAN=fabric or an EFA device selects it"});
    else
      conclude(trial, open_both_ends(&chosen, van_table[i], &error), &error);
    if (trial->outcome == OUTCOME_WORKS)
      transfer_on(&chosen, van_table[i], gpus, trial);
    report_trial(report, settings, van_table[i], trial);
  }
}

const struct trial *trials_find(const struct trials *trials, const struct van_ops *van) {
  size_t index = 0;
  while (van_table[index] != van)
    index++;
  return &trials->vans[index];
}
