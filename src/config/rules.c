/* Checks the settings against each other, and works out the defaults that depend on other settings
 * or on the host. */
#include "config/table.h"

#include "base/error.h"
#include "base/file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool settings_name_job(const struct settings *settings) {
  return settings->job_id[0] && !ORIGIN(settings, job_id)->alias;
}

bool settings_lack_counts(const struct settings *settings) {
  return settings->is_guest || settings->joins;
}

static pslite_status check_role(struct settings *settings, unsigned role, int count,
                                const char *count_variable, struct error *error) {
  if (!(settings->roles & role))
    return PSLITE_OK;
  if (count == 0)
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s is 0, but DMLC_ROLE makes this node a %s: it must be at least 1",
                count_variable, role_name(role));
  const char *alias = ORIGIN(settings, rank)->alias;
  if (settings->rank >= count)
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s is %d, but %s is %d: a %s's rank must be from 0 to %d",
                alias ? alias : "PSLITE_RANK", settings->rank, count_variable, count,
                role_name(role), count - 1);
  return PSLITE_OK;
}

/* Adds shm to the list of vans or removes it. BytePS selects shared memory with BYTEPS_ENABLE_IPC,
 * separately from its choice of van. */
static void fold_shared_memory(struct settings *settings) {
  struct setting_origin *origin = ORIGIN(settings, vans);
  enum setting_source ipc_source = ORIGIN(settings, enable_ipc)->source;
  bool wanted = settings->enable_ipc || settings->local;
  bool chosen = origin->source != SETTING_FROM_DEFAULT;
  if (chosen && !origin->alias)
    return;
  struct van_list *vans = &settings->vans;
  bool listed = !chosen || strcmp(vans->names[0], "shm") == 0;
  if (wanted && !listed) {
    memmove(vans->names[1], vans->names[0], vans->count++ * sizeof vans->names[0]);
    strcpy(vans->names[0], "shm"); // NOLINT(clang-analyzer-security.insecureAPI.strcpy): it fits
  } else if (!wanted && listed && ipc_source != SETTING_FROM_DEFAULT) {
    /* RDMA is left out too, because naming it in the list would count as asking for it. */
    *vans = (struct van_list){.names = {"tcp", "zmq"}, .count = 2};
    *origin = (struct setting_origin){ipc_source, "BYTEPS_ENABLE_IPC"};
  }
}

static uint64_t read_limit(const char *path) {
  uint64_t limit = strtoull(file_first_line("%s", path).text, NULL, 10);
  return limit > 0 ? limit : UINT64_MAX;
}

static uint64_t usable_memory(void) {
  uint64_t host = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
  uint64_t container = min_size(read_limit("/sys/fs/cgroup/memory.max"),
                                read_limit("/sys/fs/cgroup/memory/memory.limit_in_bytes"));
  return min_size(host, container);
}

static pslite_status check_job(struct settings *settings, struct error *error) {
  pslite_status status =
      check_role(settings, PSLITE_WORKER, settings->worker_count, "DMLC_NUM_WORKER", error);
  if (status == PSLITE_OK)
    status = check_role(settings, PSLITE_SERVER, settings->server_count, "DMLC_NUM_SERVER", error);
  if (status != PSLITE_OK)
    return status;
  if (settings->server_count + settings->worker_count == 0)
    return FAIL(error, PSLITE_BAD_SETTING,
                "DMLC_NUM_SERVER and DMLC_NUM_WORKER are both 0: a job needs "
                "at least one server or worker");
  if (settings->embed_scheduler && (settings->roles & PSLITE_WORKER) && settings->rank < 0)
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_EMBED_SCHEDULER is on, which puts the scheduler inside worker 0, but this "
                "worker doesn't know its rank: give each its PSLITE_RANK");
  settings->embed_scheduler &= settings->roles != PSLITE_SCHEDULER;
  return PSLITE_OK;
}

pslite_status settings_apply_rules(struct settings *settings, struct log *log,
                                   struct error *error) {
  bool has_place = settings_are_complete(settings) && !settings_lack_counts(settings);
  pslite_status status = has_place ? check_job(settings, error) : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  settings->allow_anyone &= !settings->token[0];
  if (settings->encrypt && settings->allow_anyone)
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_ENCRYPT is on, which needs a token, but PSLITE_ALLOW_ANYONE asks for a job "
                "without one. Unset one of them");
  if (settings->rdma_ack_timeout == 0)
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_RDMA_ACK_TIMEOUT is 0, which makes an RDMA device wait forever for a lost "
                "packet. Set it from 1 to 31, or unset it");

  fold_shared_memory(settings);
  settings->port_may_move = ORIGIN(settings, port)->alias != NULL;
  if (settings->hold_limit == 0)
    settings->hold_limit = round_up(usable_memory() / 2, MIB);
  if (settings->heartbeat_interval > 0)
    log_write(log, PSLITE_LOG_INFO,
              "PS_HEARTBEAT_INTERVAL has no effect: nodes always ping, and one that is silent for "
              "%s (PSLITE_PEER_TIMEOUT) is lost",
              duration_text(settings->peer_timeout).text);
  return PSLITE_OK;
}
