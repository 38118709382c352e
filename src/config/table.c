#include "config/table.h"

#include "base/clock.h"

#define FIELD(kind, member)                                                                        \
  .type = (kind), .offset = offsetof(struct settings, member),                                     \
  .size = sizeof(((struct settings *)0)->member)
#define RANGE(from, to) .least = (from), .most = (to)

/* The longest duration is long enough to mean "never", and can be added to a time without
 * overflow. */
#define LONGEST (SECOND * 3600 * 24 * 3650)
#define LARGEST (INT64_C(1) << 50)

static const struct setting_alias level_aliases[] = {
    {.name = "PS_VERBOSE",
     .translate = setting_from_verbose,
     .accepted = "a whole number from 0",
     .help = "0 selects `warning`, 1 selects `info`, and a higher number selects `debug`."},
    {0}};

static const struct setting_alias rank_aliases[] = {
    {.name = "DMLC_WORKER_ID",
     .roles = PSLITE_WORKER,
     .help = "It has the same meaning, but only workers and joint nodes read it."},
    {.name = "DMLC_RANK",
     .roles = PSLITE_SERVER | PSLITE_WORKER,
     .help = "It has the same meaning."},
    {0}};

static const struct setting_alias port_aliases[] = {
    {.name = "DMLC_PORT",
     .translate = setting_from_port,
     .roles = PSLITE_SERVER,
     .help = "It has the same meaning, but a server takes another port if this port is in use."},
    {.name = "PORT",
     .translate = setting_from_port,
     .roles = PSLITE_SERVER,
     .ambient = true,
     .help = "It works like `DMLC_PORT`."},
    {0}};

static const struct setting_alias van_aliases[] = {
    {.name = "DMLC_ENABLE_UCX",
     .translate = setting_from_enable_ucx,
     .accepted = "1 or 0 (also true or false, on or off, yes or no)",
     .help = "1 selects `rdma,tcp,zmq`, and the node logs that pslite has no UCX van."},
    {.name = "DMLC_PS_VAN_TYPE",
     .translate = setting_from_van_type,
     .accepted = "zmq, p3, ibverbs, fabric, ucx or multivan",
     .help =
         "`zmq`, `p3` and `multivan` select `zmq`. `ibverbs` and `ucx` select `rdma,tcp,zmq`. "
         "`fabric` selects `fabric,tcp,zmq`. For `p3`, `multivan` and `ucx`, the node logs that "
         "pslite has no such van."},
    {.name = "DMLC_ENABLE_RDMA",
     .translate = setting_from_enable_rdma,
     .accepted = "0, 1, zmq, p3, ibverbs, fabric, ucx or multivan",
     .help = "1 selects `rdma,tcp,zmq`, and 0 selects `shm,tcp,zmq`. The values of "
             "`DMLC_PS_VAN_TYPE` work here too."},
    {0}};

static const struct setting_alias thread_aliases[] = {
    {.name = "DMLC_GROUP_SIZE",
     .help = "Each instance in one of BytePS's groups becomes one thread."},
    {0}};

static const struct setting_alias peer_timeout_aliases[] = {
    {.name = "PS_HEARTBEAT_TIMEOUT",
     .translate = setting_from_heartbeat_timeout,
     .help = "It has the same meaning, but 0 selects the default."},
    {0}};

/* Launchers can be nested. The outermost comes first, because most of a job's nodes share it. */
static const struct setting_alias job_aliases[] = {
    {.name = "SLURM_JOB_ID", .ambient = true, .help = "Slurm sets this variable."},
    {.name = "TORCHELASTIC_RUN_ID",
     .translate = setting_from_run_id,
     .ambient = true,
     .help = "torchrun sets this variable. Its placeholder value `none` counts as unset."},
    {.name = "OMPI_MCA_ess_base_jobid", .ambient = true, .help = "Open MPI 4 sets this variable."},
    {.name = "PMIX_NAMESPACE", .ambient = true, .help = "Open MPI 5 sets this variable."},
    {0}};

static const struct setting_alias token_aliases[] = {
    {.name = "PSLITE_TOKEN_FILE",
     .translate = setting_from_token_file,
     .help = "The path of a file that holds the token as its only line. The node ignores white "
             "space, quotes and a byte order mark around the token. An empty file is an error."},
    {0}};

/* Rows are read in order. The log's level is first, so that it applies to every notice. */
const struct setting setting_table[] = {
    {"PSLITE_LOG_LEVEL", SECTION_LOG, FIELD(SETTING_LEVEL, log_level), .preset = "warning",
     .aliases = level_aliases, .help = "The least severe kind of message that the node logs."},
    {"PSLITE_TRACE", SECTION_LOG, FIELD(SETTING_TEXT, trace),
     .help = "A file in which the node records every request, for viewing in Perfetto. All nodes "
             "of a job can share one file."},

    {"DMLC_ROLE", SECTION_JOB, FIELD(SETTING_ROLE, roles), .required = true,
     .help = "This node's role. A `joint` node is both a worker and a server."},
    {"DMLC_NUM_SERVER", SECTION_JOB, FIELD(SETTING_INTEGER, server_count), RANGE(0, MAX_RANKS),
     .required = true, .help = "The number of servers in the job, including joint nodes."},
    {"DMLC_NUM_WORKER", SECTION_JOB, FIELD(SETTING_INTEGER, worker_count), RANGE(0, MAX_RANKS),
     .required = true, .help = "The number of workers in the job, including joint nodes."},
    {"DMLC_PS_ROOT_URI", SECTION_JOB, FIELD(SETTING_HOST, scheduler_host), .required = true,
     .help = "The host on which the scheduler runs."},
    {"DMLC_PS_ROOT_PORT", SECTION_JOB, FIELD(SETTING_INTEGER, scheduler_port), RANGE(1, 65535),
     .required = true, .help = "The TCP port on which the scheduler listens."},
    {"PSLITE_RANK", SECTION_JOB, FIELD(SETTING_INTEGER, rank), RANGE(-1, MAX_RANKS - 1),
     .preset = "-1", .preset_help = "the scheduler chooses the rank", .aliases = rank_aliases,
     .help =
         "This node's rank, which is its number among the nodes of its role. Ranks start at 0."},
    {"PSLITE_REPLICAS", SECTION_JOB, FIELD(SETTING_INTEGER, replicas), RANGE(1, 2), .preset = "1",
     .help = "How many servers hold each key. With 2, the job goes on when a server is lost. The "
             "scheduler's value applies to the whole job."},
    {"PSLITE_JOIN", SECTION_JOB, FIELD(SETTING_BOOLEAN, joins), .preset = "0",
     .help = "With 1, a server joins a running job in addition to the servers that it has."},
    {"PSLITE_MAX_GUESTS", SECTION_JOB, FIELD(SETTING_INTEGER, max_guests), RANGE(0, MAX_RANKS),
     .preset = "1024",
     .help = "The most guests that the job has at one time. Only the scheduler reads it."},
    {"BYTEPS_ORDERED_HOSTS", SECTION_JOB, FIELD(SETTING_TEXT, ordered_hosts),
     .help = "A list of hosts, separated by commas. The scheduler assigns ranks in the order of "
             "this list."},
    {"BYTEPS_ENABLE_MIXED_MODE", SECTION_JOB, FIELD(SETTING_BOOLEAN, mixed_mode), .preset = "0",
     .help = "With 1, the scheduler gives the lowest ranks to the servers whose hosts have no "
             "worker."},
    {"PSLITE_EMBED_SCHEDULER", SECTION_JOB, FIELD(SETTING_BOOLEAN, embed_scheduler),
     .preset_help = "on if one launch starts the whole job",
     .help = "Whether the scheduler runs inside the process of worker 0. If it does, each worker "
             "must get its rank from `PSLITE_RANK` or from a launcher."},

    {"DMLC_NODE_HOST", SECTION_ADDRESSES, FIELD(SETTING_HOST, node_host),
     .preset_help = "the address of the node's network interface",
     .help = "The address that this node advertises, which is the address that its peers connect "
             "to. It does not have to be an address of this host."},
    {"DMLC_INTERFACE", SECTION_ADDRESSES, FIELD(SETTING_INTERFACES, interfaces),
     .preset_help = "the interface that routes to the scheduler",
     .help = "The network interface whose address this node uses, or a list of the interfaces that "
             "carry its values. The first of a list that is up gives the node's address."},
    {"PSLITE_LISTEN_HOST", SECTION_ADDRESSES, FIELD(SETTING_HOST, listen_host),
     .preset_help = "the address that the node advertises",
     .help = "The address on which this node listens. `0.0.0.0` and `::` mean all addresses."},
    {"PSLITE_PORT", SECTION_ADDRESSES, FIELD(SETTING_INTEGER, port), RANGE(0, 65535), .preset = "0",
     .preset_help = "any free port", .aliases = port_aliases,
     .help = "The first of the ports on which a server accepts data links."},

    {"PSLITE_VAN", SECTION_VANS, FIELD(SETTING_VANS, vans),
     .preset_help = "every van, fastest first", .aliases = van_aliases,
     .help = "The vans (transports) that this node may use, in order of preference. Each pair of "
             "nodes uses the first van that works for both."},
    {"PSLITE_THREADS", SECTION_VANS, FIELD(SETTING_INTEGER, threads), RANGE(1, MAX_THREADS),
     .preset = "1", .aliases = thread_aliases,
     .help = "The number of threads that move data. Each thread has its own links to the node's "
             "peers."},
    {"PSLITE_CPUS", SECTION_VANS, FIELD(SETTING_CPUS, cpus),
     .preset_help = "the threads are not pinned",
     .help = "The cores to which the node pins its threads that move data, in the order of the "
             "threads."},
    {"PSLITE_WINDOW", SECTION_VANS, FIELD(SETTING_SIZE, window), RANGE(64 * KIB, GIB),
     .preset_help = "4 MiB, or 8 MiB on zmq for a node with few links; up to 32 MiB on a fast RDMA "
                    "port; up to 64 MiB on a long path",
     .help = "The most bytes that may be in flight on one link. A window that is set never grows."},
    {"PSLITE_TCP_KEEP_BBR", SECTION_VANS, FIELD(SETTING_BOOLEAN, keep_bbr), .preset = "0",
     .help = "Whether the `tcp` and `zmq` vans keep BBR on a path with a round trip under 2 ms, if "
             "BBR is the host's congestion control. By default they use CUBIC or Reno there, "
             "because BBR's pacing can halve a fast link's speed. They never replace another "
             "algorithm."},
    {"PSLITE_POOL_SIZE", SECTION_VANS, FIELD(SETTING_SIZE, pool_size), RANGE(0, LARGEST),
     .preset = "0", .preset_help = "256 MiB, or less under a low RLIMIT_MEMLOCK",
     .help = "The most memory that the node's memory pool may pin."},
    {"PSLITE_HOLD_LIMIT", SECTION_VANS, FIELD(SETTING_SIZE, hold_limit), RANGE(0, LARGEST),
     .preset = "0", .preset_help = "half of the host's or the container's memory",
     .help = "The most unpinned memory that the node may hold for requests and replies."},
    {"PSLITE_TABLE_MEMORY", SECTION_VANS, FIELD(SETTING_SIZE, table_memory), RANGE(0, LARGEST),
     .preset = "0", .preset_help = "what is free in the server's cgroup and on its host",
     .help = "The most memory that a server's embedding tables and published tensors may take. "
             "A row counts for its values, its optimiser state and 32 bytes. The default limit "
             "applies as well."},
    {"PSLITE_TRANSIENT_PINS", SECTION_VANS, FIELD(SETTING_PINS, transient_pins), .preset = "auto",
     .help =
         "Whether RDMA pins a large unregistered buffer for the time of its transfer, instead "
         "of copying it. With `auto`, it does so while pinning proves faster. With `always`, it "
         "does so at any speed. With `off`, it always copies."},
    {"PSLITE_GPU_DIRECT", SECTION_VANS, FIELD(SETTING_GPU_DIRECT, gpu_direct), .preset = "auto",
     .help = "Whether the node may copy GPU memory through host memory. With `auto`, it copies "
             "only where there is no direct path. With `off`, it always copies. With `require`, a "
             "request fails if it would need a copy."},
    {"PSLITE_GPU_DIRECT_FAR", SECTION_VANS, FIELD(SETTING_BOOLEAN, gpu_direct_far), .preset = "0",
     .help = "Whether the node uses GPUDirect RDMA even if the path from the GPU to the adapter "
             "passes through the processor. By default it copies through host memory there, "
             "unless `PSLITE_GPU_DIRECT` is `require`."},

    {"PSLITE_RDMA_DEVICE", SECTION_RDMA, FIELD(SETTING_TEXT, rdma_device),
     .preset_help = "the fastest and nearest device that reaches the peer",
     .help = "The RDMA device that this node uses, such as `mlx5_0`."},
    {"PSLITE_RDMA_PORT", SECTION_RDMA, FIELD(SETTING_INTEGER, rdma_port), RANGE(0, 255),
     .preset = "0", .preset_help = "any active port",
     .help = "The port of the RDMA device that this node uses. Ports are numbered from 1."},
    {"PSLITE_RDMA_TRAFFIC_CLASS", SECTION_RDMA, FIELD(SETTING_INTEGER, rdma_traffic_class),
     RANGE(-1, 255), .preset = "-1", .preset_help = "the device's default",
     .help = "The traffic class (type of service) of this node's RDMA packets."},
    {"PSLITE_RDMA_ACK_TIMEOUT", SECTION_RDMA, FIELD(SETTING_INTEGER, rdma_ack_timeout),
     RANGE(-1, 31), .preset = "-1", .preset_help = "the device's default",
     .help = "How long the RDMA device waits for an acknowledgement before it sends a packet "
             "again. A value of n means 4.096 microseconds times 2 to the power n. The value 0 is "
             "refused, because it makes the device wait forever."},
    {"PSLITE_RDMA_SRQ", SECTION_RDMA, FIELD(SETTING_BOOLEAN, rdma_srq), .preset = "1",
     .help = "Whether the links of a thread share one receive queue, on a device where that is "
             "safe. 0 gives each link a receive queue of its own on every device."},
    {"PSLITE_RDMA_RELAXED_ORDERING", SECTION_RDMA, FIELD(SETTING_BOOLEAN, rdma_relaxed_ordering),
     .preset = "1",
     .help = "Whether the RDMA device may use PCIe relaxed ordering for registered memory."},

    {"PSLITE_START_TIMEOUT", SECTION_TIMEOUTS, FIELD(SETTING_DURATION, start_timeout),
     RANGE(MILLISECOND, LONGEST), .preset = "600",
     .help = "How long a starting node waits for host names to resolve and for all other nodes to "
             "join."},
    {"PSLITE_PEER_TIMEOUT", SECTION_TIMEOUTS, FIELD(SETTING_DURATION, peer_timeout),
     RANGE(MILLISECOND, LONGEST), .preset = "60", .aliases = peer_timeout_aliases,
     .help = "How long a node may be silent before it counts as lost."},
    {"PSLITE_REJOIN_TIMEOUT", SECTION_TIMEOUTS, FIELD(SETTING_DURATION, rejoin_timeout),
     RANGE(0, LONGEST), .preset = "0",
     .help = "How long barriers and the end of the job wait for a new node to replace a lost one, "
             "or for a scheduler that has died to be restarted."},

    {"PSLITE_JOB_ID", SECTION_ACCESS, FIELD(SETTING_TEXT, job_id),
     .preset_help = "the id that the launcher gives", .aliases = job_aliases,
     .help = "A name for the job. The scheduler refuses a process with another id, such as one "
             "that is left over from an earlier job. Set the id if the job consists of several "
             "launches, or if you will replace lost nodes."},
    {"PSLITE_TOKEN", SECTION_ACCESS, FIELD(SETTING_SECRET, token), .aliases = token_aliases,
     .preset_help = "the token in ~/.pslite-token",
     .help = "The job's token, which is a secret that every node must hold in order to join. "
             "pslite never logs the token."},
    {"PSLITE_ALLOW_ANYONE", SECTION_ACCESS, FIELD(SETTING_BOOLEAN, allow_anyone), .preset = "0",
     .help = "Whether the job runs without a token. Anyone who can reach the scheduler can then "
             "join the job. This setting has no effect if you also set a token."},
    {"PSLITE_ENCRYPT", SECTION_ACCESS, FIELD(SETTING_BOOLEAN, encrypt), .preset = "0",
     .help = "Whether the job encrypts all data that travels between hosts. Encrypted data always "
             "goes through the `zmq` van."},
    {"PSLITE_SNAPSHOT_ROOT", SECTION_ACCESS, FIELD(SETTING_TEXT, snapshot_root),
     .help = "On a server, the absolute path of the only folder below which workers may save and "
             "load snapshots. Without it, they may name any folder that the server can use."},

    {"BYTEPS_ENABLE_IPC", SECTION_INHERITED, FIELD(SETTING_BOOLEAN, enable_ipc),
     .help = "1 puts `shm` first among the vans, and 0 leaves `shm` out. This setting has no "
             "effect if `PSLITE_VAN` is set."},
    {"DMLC_LOCAL", SECTION_INHERITED, FIELD(SETTING_BOOLEAN, local), .preset = "0",
     .help =
         "1 puts `shm` first among the vans. This setting has no effect if `PSLITE_VAN` is set."},
    {"DMLC_USE_KUBERNETES", SECTION_INHERITED, FIELD(SETTING_BOOLEAN, kubernetes), .preset = "0",
     .help = "With 1, the scheduler listens on all addresses, and does not wait for its own name "
             "to resolve."},
    {"PS_HEARTBEAT_INTERVAL", SECTION_INHERITED, FIELD(SETTING_DURATION, heartbeat_interval),
     RANGE(0, LONGEST),
     .help = "This setting has no effect. Nodes always send heartbeats, at an interval that they "
             "derive from `PSLITE_PEER_TIMEOUT`."},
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
