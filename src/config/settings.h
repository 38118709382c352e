/* A node's settings. They are read once, from the caller's list and the environment, and are
 * read-only afterwards. A text that is unset is "". table.c has each setting's default and help. */
#ifndef PSLITE_CONFIG_SETTINGS_H
#define PSLITE_CONFIG_SETTINGS_H

#include "base/error.h"
#include "base/log.h"

#define SETTING_TEXT_CAPACITY 256
#define MAX_VANS 8
#define VAN_NAME_CAPACITY 16
#define MAX_NAMED_INTERFACES 8
#define MAX_THREADS 64
#define MAX_RANKS 65536 /* for each role */
#define MAX_SETTINGS 48
#define SETTING_VALUE_CAPACITY (16 * SETTING_TEXT_CAPACITY) /* holds the longest value */

struct van_list {
  /* The names are in lower case, without repeats. They are not checked against the known vans. */
  char names[MAX_VANS][VAN_NAME_CAPACITY];
  unsigned count; /* 0 means the default, which is every van */
};

struct interface_list {
  /* Without repeats, and not checked against the host's interfaces. Unused names are "". */
  char names[MAX_NAMED_INTERFACES][SETTING_TEXT_CAPACITY];
  unsigned count;
};

struct cpu_list {
  int numbers[MAX_THREADS];
  unsigned count; /* 0 means that threads are not pinned */
};

enum transient_pins { TRANSIENT_PINS_AUTO, TRANSIENT_PINS_OFF, TRANSIENT_PINS_ALWAYS };
enum gpu_direct { GPU_DIRECT_AUTO, GPU_DIRECT_OFF, GPU_DIRECT_REQUIRE };

enum setting_source {
  SETTING_FROM_DEFAULT,
  SETTING_FROM_GIVEN,
  SETTING_FROM_ENVIRONMENT,
  SETTING_FROM_LAUNCHER
};

struct setting_origin {
  enum setting_source source;
  /* The launcher or the other variable that gave the value. NULL if the setting's own variable
   * did. */
  const char *alias;
};

struct settings {
  unsigned roles;                             /* DMLC_ROLE */
  int server_count;                           /* DMLC_NUM_SERVER */
  int worker_count;                           /* DMLC_NUM_WORKER */
  char scheduler_host[SETTING_TEXT_CAPACITY]; /* DMLC_PS_ROOT_URI */
  int scheduler_port;                         /* DMLC_PS_ROOT_PORT */
  char node_host[SETTING_TEXT_CAPACITY];      /* DMLC_NODE_HOST: the address to advertise */
  struct interface_list interfaces;           /* DMLC_INTERFACE */
  char listen_host[SETTING_TEXT_CAPACITY];    /* PSLITE_LISTEN_HOST */
  int port;                                   /* PSLITE_PORT: a server's first data port; 0: any */
  bool port_may_move; /* the port came from PORT or DMLC_PORT, so any other will do if it is busy */
  int rank;           /* PSLITE_RANK; -1: the scheduler chooses */
  char ordered_hosts[SETTING_VALUE_CAPACITY]; /* BYTEPS_ORDERED_HOSTS */
  bool mixed_mode;                            /* BYTEPS_ENABLE_MIXED_MODE */
  bool embed_scheduler; /* PSLITE_EMBED_SCHEDULER; on a scheduler, whether it is embedded */
  int replicas;         /* PSLITE_REPLICAS */
  bool joins;           /* PSLITE_JOIN */
  int max_guests;       /* PSLITE_MAX_GUESTS */
  /* A guest has the role of a worker here. Its two counts are 0 until the scheduler has given them,
   * together with `encrypt`. */
  bool is_guest;

  struct van_list vans;               /* PSLITE_VAN */
  int threads;                        /* PSLITE_THREADS */
  struct cpu_list cpus;               /* PSLITE_CPUS */
  uint64_t window;                    /* PSLITE_WINDOW, or 0; read it through settings_window */
  uint64_t pool_size;                 /* PSLITE_POOL_SIZE; 0: the memlock limit decides */
  uint64_t hold_limit;                /* PSLITE_HOLD_LIMIT: the most that plain buffers may hold */
  uint64_t table_memory;              /* PSLITE_TABLE_MEMORY; 0: no limit of its own */
  bool keep_bbr;                      /* PSLITE_TCP_KEEP_BBR */
  enum transient_pins transient_pins; /* PSLITE_TRANSIENT_PINS */
  enum gpu_direct gpu_direct;         /* PSLITE_GPU_DIRECT */
  bool gpu_direct_far;                /* PSLITE_GPU_DIRECT_FAR */

  char rdma_device[SETTING_TEXT_CAPACITY]; /* PSLITE_RDMA_DEVICE */
  int rdma_port;                           /* PSLITE_RDMA_PORT; 0: any active one */
  int rdma_traffic_class;                  /* PSLITE_RDMA_TRAFFIC_CLASS; -1: the device's */
  bool rdma_srq;                           /* PSLITE_RDMA_SRQ */
  bool rdma_relaxed_ordering;              /* PSLITE_RDMA_RELAXED_ORDERING */
  int rdma_ack_timeout; /* PSLITE_RDMA_ACK_TIMEOUT, n for 4.096 us * 2^n; -1: the device's */

  int64_t start_timeout;  /* PSLITE_START_TIMEOUT */
  int64_t peer_timeout;   /* PSLITE_PEER_TIMEOUT */
  int64_t rejoin_timeout; /* PSLITE_REJOIN_TIMEOUT */

  char job_id[SETTING_TEXT_CAPACITY];         /* PSLITE_JOB_ID; by default the launcher's */
  char token[4 * SETTING_TEXT_CAPACITY];      /* PSLITE_TOKEN or PSLITE_TOKEN_FILE; never logged */
  char snapshot_root[SETTING_VALUE_CAPACITY]; /* PSLITE_SNAPSHOT_ROOT */
  bool allow_anyone;                          /* PSLITE_ALLOW_ANYONE; false if a token is given */
  bool encrypt;                               /* PSLITE_ENCRYPT */

  pslite_log_level log_level;         /* PSLITE_LOG_LEVEL */
  char trace[SETTING_VALUE_CAPACITY]; /* PSLITE_TRACE */

  bool kubernetes; /* DMLC_USE_KUBERNETES */

  int local_rank; /* the number of this process on its host, by its launcher; -1 if unknown */

  /* These three are set only under a launcher whose first task runs the scheduler. */
  uint64_t launch_id;           /* equal for the tasks of one launch; 0 without a launcher */
  bool may_span_hosts;          /* the launch is not known to be on one host */
  bool scheduler_port_may_move; /* if the port is busy, settings_scheduler_port gives others */

  char token_file[SETTING_TEXT_CAPACITY]; /* the per-user file that gave the token, or "" */

  /* The fields above already include the effect of these three. */
  bool local;                 /* DMLC_LOCAL */
  bool enable_ipc;            /* BYTEPS_ENABLE_IPC */
  int64_t heartbeat_interval; /* PS_HEARTBEAT_INTERVAL */

  struct setting_origin origins[MAX_SETTINGS]; /* in the table's order */
};

/* Reads and checks a node's settings. `given` and `environment` each hold "NAME=value" strings up
 * to a NULL, or are NULL. `given` overrides `environment`. This also sets the level of `log`, and
 * writes notices there. */
pslite_status settings_read(struct settings *settings, const char *const *given,
                            const char *const *environment, struct log *log, struct error *error);

/* As settings_read, but takes nothing from a launcher, and does not check the settings against each
 * other. */
pslite_status settings_read_given(struct settings *settings, const char *const *given,
                                  const char *const *environment, struct log *log,
                                  struct error *error);

/* As settings_read, but the required settings may be missing. */
pslite_status settings_read_some(struct settings *settings, const char *const *given,
                                 const char *const *environment, struct log *log,
                                 struct error *error);

/* As settings_read, for a program that is not a node and needs only the scheduler's address. */
pslite_status settings_read_address(struct settings *settings, const char *const *given,
                                    const char *const *environment, struct log *log,
                                    struct error *error);

/* As settings_read, for a guest. What the variables say about a place in the job is ignored. */
pslite_status settings_read_guest(struct settings *settings, const char *const *given,
                                  const char *const *environment, struct log *log,
                                  struct error *error);

/* Reads the token from the user's own file, and makes that file if there is none. Does nothing if a
 * token is set or the job is open to anyone. Call it after settings_read. */
pslite_status settings_find_token(struct settings *settings, struct log *log, struct error *error);

/* Whether PSLITE_JOB_ID itself is set, rather than a launcher's variable. */
bool settings_name_job(const struct settings *settings);

/* Whether the node takes the job's counts from the scheduler, as a guest and a joining server do.
 */
bool settings_lack_counts(const struct settings *settings);

/* A scheduler whose port may move tries these ports in turn. Choice 0 is `scheduler_port`. */
#define SCHEDULER_PORT_CHOICES 8
int settings_scheduler_port(const struct settings *settings, unsigned choice);

/* Returns how many bytes a link may have in flight. A link may use more if PSLITE_WINDOW is not
 * set. */
static inline uint64_t settings_window(const struct settings *settings) {
  return settings->window ? settings->window : 4 * MIB;
}

/* Both return the position of `name` in the list, or -1. */
int settings_van_index(const struct van_list *vans, const char *name);
int settings_interface_index(const struct interface_list *interfaces, const char *name);

struct setting_description {
  const char *name;
  struct setting_origin origin;
  char value[SETTING_VALUE_CAPACITY]; /* as it could be typed; "(hidden)" for a token */
};

/* Describes one setting after settings_read. Count `index` up from 0 until this returns false. */
bool settings_describe(const struct settings *settings, size_t index,
                       struct setting_description *description);

#endif
