/* A node's settings, read once from the caller's list and the environment through one table.
 * Read-only afterwards. Text that is unset is "". */
#ifndef PSLITE_CONFIG_SETTINGS_H
#define PSLITE_CONFIG_SETTINGS_H

#include "base/error.h"
#include "base/log.h"

#define SETTING_TEXT_CAPACITY 256
#define MAX_VANS 8
#define VAN_NAME_CAPACITY 16
#define MAX_THREADS 64
#define MAX_RANKS 65536 /* of each role */
#define MAX_SETTINGS 48
#define SETTING_VALUE_CAPACITY (16 * SETTING_TEXT_CAPACITY) /* holds the longest value */

struct van_list {
  char names[MAX_VANS]
            [VAN_NAME_CAPACITY]; /* lower case, no repeats; not checked against the vans */
  unsigned count;                /* 0: the default, every van */
};

struct cpu_list {
  int numbers[MAX_THREADS];
  unsigned count; /* 0: threads are not pinned */
};

enum gpu_direct { GPU_DIRECT_AUTO, GPU_DIRECT_OFF, GPU_DIRECT_REQUIRE };

enum setting_source {
  SETTING_FROM_DEFAULT,
  SETTING_FROM_GIVEN,
  SETTING_FROM_ENVIRONMENT,
  SETTING_FROM_LAUNCHER
};

struct setting_origin {
  enum setting_source source;
  /* The launcher, or the variable that gave the value where that was not the setting's own. */
  const char *alias;
};

struct settings {
  unsigned roles;                             /* DMLC_ROLE */
  int server_count;                           /* DMLC_NUM_SERVER */
  int worker_count;                           /* DMLC_NUM_WORKER */
  char scheduler_host[SETTING_TEXT_CAPACITY]; /* DMLC_PS_ROOT_URI */
  int scheduler_port;                         /* DMLC_PS_ROOT_PORT */
  char node_host[SETTING_TEXT_CAPACITY];      /* DMLC_NODE_HOST: the address to advertise */
  char interface[SETTING_TEXT_CAPACITY];      /* DMLC_INTERFACE */
  char listen_host[SETTING_TEXT_CAPACITY];    /* PSLITE_LISTEN_HOST */
  int port;                                   /* PSLITE_PORT: a server's first data port; 0: any */
  bool port_may_move; /* it came from PORT or DMLC_PORT: if it is busy, take any other */
  int rank;           /* PSLITE_RANK; -1: the scheduler chooses */
  char ordered_hosts[SETTING_VALUE_CAPACITY]; /* BYTEPS_ORDERED_HOSTS */
  bool embed_scheduler; /* PSLITE_EMBED_SCHEDULER; on a scheduler, that it is embedded */

  struct van_list vans; /* PSLITE_VAN */
  int threads;          /* PSLITE_THREADS, 1 */
  struct cpu_list cpus; /* PSLITE_CPUS */
  uint64_t window;      /* PSLITE_WINDOW: what a link may have in flight; 0: see settings_window */
  uint64_t pool_size;   /* PSLITE_POOL_SIZE; 0: chosen from the limit */
  uint64_t hold_limit;  /* PSLITE_HOLD_LIMIT: the cap on unpinned buffers; half of the memory */
  enum gpu_direct gpu_direct; /* PSLITE_GPU_DIRECT */

  char rdma_device[SETTING_TEXT_CAPACITY]; /* PSLITE_RDMA_DEVICE */
  int rdma_port;                           /* PSLITE_RDMA_PORT; 0: any active one */
  int rdma_traffic_class;                  /* PSLITE_RDMA_TRAFFIC_CLASS; -1: the device's */
  int rdma_ack_timeout; /* PSLITE_RDMA_ACK_TIMEOUT, n for 4.096 us * 2^n; -1: the device's */

  int64_t start_timeout;  /* PSLITE_START_TIMEOUT, 600 s */
  int64_t peer_timeout;   /* PSLITE_PEER_TIMEOUT, 60 s */
  int64_t rejoin_timeout; /* PSLITE_REJOIN_TIMEOUT, 0 */

  char job_id[SETTING_TEXT_CAPACITY];    /* PSLITE_JOB_ID; by default the launcher's */
  char token[4 * SETTING_TEXT_CAPACITY]; /* PSLITE_TOKEN or PSLITE_TOKEN_FILE; never logged */
  bool allow_anyone;                     /* PSLITE_ALLOW_ANYONE; off where a token is given */
  bool encrypt;                          /* PSLITE_ENCRYPT */

  pslite_log_level log_level;         /* PSLITE_LOG_LEVEL */
  char trace[SETTING_VALUE_CAPACITY]; /* PSLITE_TRACE */

  bool kubernetes; /* DMLC_USE_KUBERNETES */

  /* Under a launcher that starts the scheduler too. */
  uint64_t launch_id;           /* equal for the tasks of one launch; 0 without a launcher */
  bool may_span_hosts;          /* the launch is not known to be on one host */
  bool scheduler_port_may_move; /* to one of settings_scheduler_port, if another job has it */

  char token_file[SETTING_TEXT_CAPACITY]; /* the per-user file that gave the token, or "" */

  /* Folded into the fields above already. */
  bool local;                 /* DMLC_LOCAL */
  bool enable_ipc;            /* BYTEPS_ENABLE_IPC */
  int64_t heartbeat_interval; /* PS_HEARTBEAT_INTERVAL */

  struct setting_origin origins[MAX_SETTINGS]; /* in the table's order */
};

/* `given` holds "NAME=value" strings up to a NULL, or is NULL; they override `environment`, which
 * has the same form. Sets the level of `log`, and writes notices there. */
pslite_status settings_read(struct settings *settings, const char *const *given,
                            const char *const *environment, struct log *log, struct error *error);

/* As settings_read, but only what is set: nothing is taken from a launcher, or checked together. */
pslite_status settings_read_given(struct settings *settings, const char *const *given,
                                  const char *const *environment, struct log *log,
                                  struct error *error);

/* As settings_read, but the job may be unknown or known in part. */
pslite_status settings_read_some(struct settings *settings, const char *const *given,
                                 const char *const *environment, struct log *log,
                                 struct error *error);

/* As settings_read, for a program that is no node: it needs only the scheduler's address. */
pslite_status settings_read_address(struct settings *settings, const char *const *given,
                                    const char *const *environment, struct log *log,
                                    struct error *error);

/* After reading: unless a token is given or the job is open to anyone, takes the token from the
 * user's own file, and makes that file if there is none. */
pslite_status settings_find_token(struct settings *settings, struct log *log, struct error *error);

/* Whether PSLITE_JOB_ID itself is set, rather than a launcher's variable. */
bool settings_name_job(const struct settings *settings);

/* The ports that a scheduler whose port may move tries in turn. The first is `scheduler_port`. */
#define SCHEDULER_PORT_CHOICES 8
int settings_scheduler_port(const struct settings *settings, unsigned choice);

/* What a link may have in flight, unless its van needs more and PSLITE_WINDOW is not set. */
static inline uint64_t settings_window(const struct settings *settings) {
  return settings->window ? settings->window : 4 * MIB;
}

/* Where `name` is in the list, or -1. */
int settings_van_index(const struct van_list *vans, const char *name);

struct setting_description {
  const char *name;
  struct setting_origin origin;
  char value[SETTING_VALUE_CAPACITY]; /* as it could be typed; "(hidden)" for a token */
};

/* Describes one setting after settings_read. Count `index` up from 0 until this returns false. */
bool settings_describe(const struct settings *settings, size_t index,
                       struct setting_description *description);

#endif
