#include "config/table.h"

#include "base/clock.h"

#define FIELD(kind, member)                                                                        \
  .type = (kind), .offset = offsetof(struct settings, member),                                     \
  .size = sizeof(((struct settings *)0)->member)
#define RANGE(from, to) .least = (from), .most = (to)

/* Long enough to mean "never", and short enough to add to a time. */
#define LONGEST (SECOND * 3600 * 24 * 3650)
#define LARGEST (INT64_C(1) << 50)

static const struct setting_alias level_aliases[] = {
    {.name = "PS_VERBOSE",
     .translate = setting_from_verbose,
     .accepted = "a whole number from 0",
     .help = "0 is `warning`, 1 is `info`, and more is `debug`."},
    {0}};

static const struct setting_alias rank_aliases[] = {
    {.name = "DMLC_WORKER_ID",
     .roles = PSLITE_WORKER,
     .help = "The same, read by workers and joint nodes only."},
    {.name = "DMLC_RANK", .roles = PSLITE_SERVER | PSLITE_WORKER, .help = "The same."},
    {0}};

static const struct setting_alias port_aliases[] = {
    {.name = "DMLC_PORT",
     .translate = setting_from_port,
     .roles = PSLITE_SERVER,
     .help = "The same, but a server that finds the port busy takes another."},
    {.name = "PORT",
     .translate = setting_from_port,
     .roles = PSLITE_SERVER,
     .ambient = true,
     .help = "As `DMLC_PORT`."},
    {0}};

static const struct setting_alias van_aliases[] = {
    {.name = "DMLC_ENABLE_UCX",
     .translate = setting_from_enable_ucx,
     .accepted = "1 or 0 (also true or false, on or off, yes or no)",
     .help = "1 is `rdma,tcp,zmq`, with a notice."},
    {.name = "DMLC_PS_VAN_TYPE",
     .translate = setting_from_van_type,
     .accepted = "zmq, p3, ibverbs, fabric, ucx or multivan",
     .help = "`zmq` is `zmq`, and `ibverbs` is `rdma,tcp,zmq`. With a notice, `p3` and `multivan` "
             "are `zmq`, and `fabric` and `ucx` are `rdma,tcp,zmq`."},
    {.name = "DMLC_ENABLE_RDMA",
     .translate = setting_from_enable_rdma,
     .accepted = "0, 1, zmq, p3, ibverbs, fabric, ucx or multivan",
     .help = "As `DMLC_PS_VAN_TYPE`; also 1 is `rdma,tcp,zmq`, and 0 is `shm,tcp,zmq`."},
    {0}};

static const struct setting_alias thread_aliases[] = {
    {.name = "DMLC_GROUP_SIZE", .help = "The same: each instance of a group becomes a thread."},
    {0}};

static const struct setting_alias peer_timeout_aliases[] = {
    {.name = "PS_HEARTBEAT_TIMEOUT",
     .translate = setting_from_heartbeat_timeout,
     .help = "The same; 0 leaves the default."},
    {0}};

/* Launchers nest. The outermost comes first, since most of a job's nodes share it. */
static const struct setting_alias job_aliases[] = {
    {.name = "SLURM_JOB_ID", .ambient = true, .help = "Set by Slurm."},
    {.name = "TORCHELASTIC_RUN_ID",
     .translate = setting_from_run_id,
     .ambient = true,
     .help = "Set by torchrun. Its placeholder `none` counts as unset."},
    {.name = "OMPI_MCA_ess_base_jobid", .ambient = true, .help = "Set by Open MPI 4."},
    {.name = "PMIX_NAMESPACE", .ambient = true, .help = "Set by Open MPI 5."},
    {0}};

static const struct setting_alias token_aliases[] = {
    {.name = "PSLITE_TOKEN_FILE",
     .translate = setting_from_token_file,
     .help = "The path of a file that holds the token as its only line. White space, quotes and a "
             "byte order mark round it are dropped. An empty file is an error."},
    {0}};

/* Rows are read in order. The log's level is first, so that it applies to every notice. */
const struct setting setting_table[] = {
    {"PSLITE_LOG_LEVEL", SECTION_LOG, FIELD(SETTING_LEVEL, log_level), .preset = "warning",
     .aliases = level_aliases, .help = "How much the node says."},
    {"PSLITE_TRACE", SECTION_LOG, FIELD(SETTING_TEXT, trace),
     .help = "A file to record every request in, for Perfetto. The job's nodes share it."},

    {"DMLC_ROLE", SECTION_JOB, FIELD(SETTING_ROLE, roles), .required = true,
     .help = "This node's role. `joint` is a worker and a server in one."},
    {"DMLC_NUM_SERVER", SECTION_JOB, FIELD(SETTING_INTEGER, server_count), RANGE(0, MAX_RANKS),
     .required = true, .help = "How many servers the job has, joint nodes included."},
    {"DMLC_NUM_WORKER", SECTION_JOB, FIELD(SETTING_INTEGER, worker_count), RANGE(0, MAX_RANKS),
     .required = true, .help = "How many workers the job has, joint nodes included."},
    {"DMLC_PS_ROOT_URI", SECTION_JOB, FIELD(SETTING_HOST, scheduler_host), .required = true,
     .help = "Where the scheduler is."},
    {"DMLC_PS_ROOT_PORT", SECTION_JOB, FIELD(SETTING_INTEGER, scheduler_port), RANGE(1, 65535),
     .required = true, .help = "The scheduler's TCP port."},
    {"PSLITE_RANK", SECTION_JOB, FIELD(SETTING_INTEGER, rank), RANGE(-1, MAX_RANKS - 1),
     .preset = "-1", .preset_help = "the scheduler chooses", .aliases = rank_aliases,
     .help = "This node's rank in its role, from 0."},
    {"BYTEPS_ORDERED_HOSTS", SECTION_JOB, FIELD(SETTING_TEXT, ordered_hosts),
     .help = "Hosts, separated by commas, in the order in which the scheduler gives out ranks."},
    {"PSLITE_EMBED_SCHEDULER", SECTION_JOB, FIELD(SETTING_BOOLEAN, embed_scheduler),
     .preset_help = "on where one launch is the whole job",
     .help = "Runs the scheduler inside the process of worker 0, which must be given its rank."},

    {"DMLC_NODE_HOST", SECTION_ADDRESSES, FIELD(SETTING_HOST, node_host),
     .preset_help = "the interface's address",
     .help = "Where peers find this node. It need not be an address of this host."},
    {"DMLC_INTERFACE", SECTION_ADDRESSES, FIELD(SETTING_TEXT, interface),
     .preset_help = "the one that routes to the scheduler",
     .help = "The network interface whose address this node uses."},
    {"PSLITE_LISTEN_HOST", SECTION_ADDRESSES, FIELD(SETTING_HOST, listen_host),
     .preset_help = "the advertised address",
     .help = "The address to listen on. `0.0.0.0` and `::` mean all."},
    {"PSLITE_PORT", SECTION_ADDRESSES, FIELD(SETTING_INTEGER, port), RANGE(0, 65535), .preset = "0",
     .preset_help = "any free port", .aliases = port_aliases,
     .help = "A server's first port for data."},

    {"PSLITE_VAN", SECTION_VANS, FIELD(SETTING_VANS, vans),
     .preset_help = "every van, fastest first", .aliases = van_aliases,
     .help = "The vans to allow. Each pair of nodes takes the first that both can use."},
    {"PSLITE_THREADS", SECTION_VANS, FIELD(SETTING_INTEGER, threads), RANGE(1, MAX_THREADS),
     .preset = "1", .aliases = thread_aliases,
     .help = "How many threads move data, each with links of its own."},
    {"PSLITE_CPUS", SECTION_VANS, FIELD(SETTING_CPUS, cpus), .preset_help = "not pinned",
     .help = "The cores to pin those threads to, in order."},
    {"PSLITE_WINDOW", SECTION_VANS, FIELD(SETTING_SIZE, window), RANGE(64 * KIB, GIB),
     .preset_help = "4 MiB; on zmq 8, for up to 16 links with 32 MiB of the hold limit each",
     .help = "How much one link may have in flight."},
    {"PSLITE_POOL_SIZE", SECTION_VANS, FIELD(SETTING_SIZE, pool_size), RANGE(0, LARGEST),
     .preset = "0", .preset_help = "chosen from RLIMIT_MEMLOCK",
     .help = "The most memory that the pool may pin."},
    {"PSLITE_HOLD_LIMIT", SECTION_VANS, FIELD(SETTING_SIZE, hold_limit), RANGE(0, LARGEST),
     .preset = "0", .preset_help = "half of the host's or the container's memory",
     .help = "The most unpinned memory that the node may hold for requests and replies."},
    {"PSLITE_GPU_DIRECT", SECTION_VANS, FIELD(SETTING_GPU_DIRECT, gpu_direct), .preset = "auto",
     .help = "Whether GPU memory moves without a copy through the host. `auto` copies where it "
             "must, `off` always copies, and `require` fails a request rather than copy."},

    {"PSLITE_RDMA_DEVICE", SECTION_RDMA, FIELD(SETTING_TEXT, rdma_device),
     .preset_help = "one that reaches the peer", .help = "The RDMA device, such as `mlx5_0`."},
    {"PSLITE_RDMA_PORT", SECTION_RDMA, FIELD(SETTING_INTEGER, rdma_port), RANGE(0, 255),
     .preset = "0", .preset_help = "any active port", .help = "The device's port, from 1."},
    {"PSLITE_RDMA_TRAFFIC_CLASS", SECTION_RDMA, FIELD(SETTING_INTEGER, rdma_traffic_class),
     RANGE(-1, 255), .preset = "-1", .preset_help = "the device's",
     .help = "The traffic class (type of service) of RDMA packets."},
    {"PSLITE_RDMA_ACK_TIMEOUT", SECTION_RDMA, FIELD(SETTING_INTEGER, rdma_ack_timeout),
     RANGE(-1, 31), .preset = "-1", .preset_help = "the device's",
     .help = "With n, the device sends again after 4.096 us times 2 to the power n."},

    {"PSLITE_START_TIMEOUT", SECTION_TIMEOUTS, FIELD(SETTING_DURATION, start_timeout),
     RANGE(MILLISECOND, LONGEST), .preset = "600",
     .help = "How long to wait for names to resolve and for every node to join."},
    {"PSLITE_PEER_TIMEOUT", SECTION_TIMEOUTS, FIELD(SETTING_DURATION, peer_timeout),
     RANGE(MILLISECOND, LONGEST), .preset = "60", .aliases = peer_timeout_aliases,
     .help = "How long a node may be silent before it counts as lost."},
    {"PSLITE_REJOIN_TIMEOUT", SECTION_TIMEOUTS, FIELD(SETTING_DURATION, rejoin_timeout),
     RANGE(0, LONGEST), .preset = "0",
     .help = "How long barriers and the job's end wait for a lost node's replacement."},

    {"PSLITE_JOB_ID", SECTION_ACCESS, FIELD(SETTING_TEXT, job_id), .preset_help = "the launcher's",
     .aliases = job_aliases,
     .help = "Names the job, so that a leftover process of another is refused. Set it where "
             "separate launches make up one job, and where lost nodes are to be replaced."},
    {"PSLITE_TOKEN", SECTION_ACCESS, FIELD(SETTING_SECRET, token), .aliases = token_aliases,
     .preset_help = "the one in ~/.pslite-token",
     .help = "A secret that every node must hold in order to join. It is never logged."},
    {"PSLITE_ALLOW_ANYONE", SECTION_ACCESS, FIELD(SETTING_BOOLEAN, allow_anyone), .preset = "0",
     .help =
         "Runs the job without a token, so that anyone who reaches the scheduler can join it. A "
         "token that is given overrides this."},
    {"PSLITE_ENCRYPT", SECTION_ACCESS, FIELD(SETTING_BOOLEAN, encrypt), .preset = "0",
     .help = "Sends all data between hosts through `zmq`, encrypted."},

    {"BYTEPS_ENABLE_IPC", SECTION_INHERITED, FIELD(SETTING_BOOLEAN, enable_ipc),
     .help = "Without `PSLITE_VAN`: 1 puts `shm` first among the vans, and 0 leaves it out."},
    {"DMLC_LOCAL", SECTION_INHERITED, FIELD(SETTING_BOOLEAN, local), .preset = "0",
     .help = "Without `PSLITE_VAN`: 1 puts `shm` first among the vans."},
    {"DMLC_USE_KUBERNETES", SECTION_INHERITED, FIELD(SETTING_BOOLEAN, kubernetes), .preset = "0",
     .help = "The scheduler listens on all addresses, and doesn't wait for its own name to "
             "resolve."},
    {"PS_HEARTBEAT_INTERVAL", SECTION_INHERITED, FIELD(SETTING_DURATION, heartbeat_interval),
     RANGE(0, LONGEST),
     .help = "Has no effect: nodes always ping, at a pace that follows `PSLITE_PEER_TIMEOUT`."},
};

const size_t setting_count = COUNT_OF(setting_table);

size_t setting_index_at(size_t offset) {
  size_t index = 0;
  while (setting_table[index].offset != offset)
    index++;
  return index;
}

bool settings_are_complete(const struct settings *settings) {
  for (size_t i = 0; i < setting_count; i++)
    if (setting_table[i].required && settings->origins[i].source == SETTING_FROM_DEFAULT)
      return false;
  return true;
}

_Static_assert(COUNT_OF(setting_table) <= MAX_SETTINGS, "raise MAX_SETTINGS");
