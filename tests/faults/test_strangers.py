"""Connections and processes that are no part of the job, and the levels of protection."""

import contextlib
import random
import socket

from faults.cases import OVER_IP, WITH_SOCKETS, case
from faults.job import KIB, MIB, Job
from faults.network import Network
from faults.process import PACE, ROLES, assert_fails, assert_ok
from faults.sockets import ZEROMQ_GREETING, connect, listeners

TOKEN = "a-token-for-this-test-only"
# As in node/node.h.
DATA_MARKER = b"values in clear"
COMMAND_MARKER = b"command in clear"

NOISES = (
    b"",
    b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
    bytes(4 * KIB),
    b"\xff" * 4 * KIB,
    b"pslite/1" + bytes(4 * KIB),
    ZEROMQ_GREETING,
    ZEROMQ_GREETING + b"\x06\x7f" + b"\xff" * 7,
    *(random.Random(seed).randbytes(8 << seed) for seed in range(14)),
)


def entrances(job):
    found = [entrance for node in job.nodes() for entrance in listeners(node)]
    assert len(found) >= (1 if job.van == "rdma" else 2)
    return found


@case(
    "A port scan, an HTTP request or random bytes reach a node",
    "The node closes the connection. The job is not disturbed, and no handler sees any of the "
    "bytes.",
)
def test_noise(job):
    for is_open in (0, 1):
        job.start(PSLITE_ALLOW_ANYONE=is_open)
        job.start_traffic(largest=64 * KIB)
        before = {node: node.resident_bytes() for node in job.nodes()}
        for entrance in entrances(job):
            for noise in NOISES:
                with connect(*entrance) as connection, contextlib.suppress(OSError):
                    connection.sendall(noise)
                    connection.shutdown(socket.SHUT_WR)
                    while connection.recv(4096):
                        pass
        job.assert_undisturbed()
        assert job.servers[0].handled() == 0
        assert all(node.resident_bytes() < size + 64 * MIB for node, size in before.items())
        job.finish()
        job.scheduler.await_exit()


@case(
    "Someone opens many connections, and sends nothing on them",
    "The job is not disturbed. A replacement can still join, and the job can finish.",
)
def test_silent_connections(job):
    job.start(1, 2)
    job.start_traffic(largest=64 * KIB)
    for entrance in entrances(job):
        connections = [connection for _ in range(100) if (connection := connect(*entrance))]
        assert connections
        for connection in connections:
            job.cleanup.enter_context(connection)
    job.assert_undisturbed()
    victim = job.workers[1]
    victim.kill()
    job.await_loss(victim)
    assert_ok(job.replace(victim).push(job.servers[0]))
    job.finish()


@case(
    "A worker of another job connects to a server's data port",
    "The server refuses the link, because the worker lacks this job's secret. The start of that "
    "worker fails.",
    vans=OVER_IP,
)
def test_data_link_of_another_job(job):
    port = job.free_port()
    job.start(PSLITE_PORT=port, DMLC_NODE_HOST="127.0.0.2")
    job.start_traffic(largest=64 * KIB)
    with Job(job.van) as other:
        other.configure(PSLITE_PORT=port, PSLITE_START_TIMEOUT=5 * PACE)
        other.launch("scheduler")
        other.launch("server", DMLC_NODE_HOST="127.0.0.2", PSLITE_LISTEN_HOST="127.0.0.3")
        assert_fails(other.launch("worker").expect("start"), None, "server 0")
    job.assert_undisturbed()
    job.finish()


def assert_turned_away(job, strangers, *words):
    """They come while there is room for them."""
    nodes = [job.launch("scheduler"), job.launch("server")]
    for stranger in [job.launch("worker", **settings) for settings in strangers]:
        assert_fails(stranger.expect("start"), "REFUSED", *words)
    job.gather([*nodes, job.launch("worker")])
    job.exchange_and_finish()


@case(
    "A process that is left over from an earlier job tries to join",
    "The process fails with `REFUSED` if its `PSLITE_JOB_ID` differs from the job's. By default, "
    "that id is the one that the launcher gives.",
    once=True,
)
def test_leftover_process(job):
    job.configure(SLURM_JOB_ID=1002, PSLITE_JOB_ID=None)
    assert_turned_away(job, [{"SLURM_JOB_ID": 1001}, {"PSLITE_JOB_ID": "1001"}], "1001", "job")


@case(
    "A node has a different token than the job",
    "That node fails with `REFUSED`, and the job continues. Neither token appears in a log or in a "
    "message.",
    once=True,
)
def test_wrong_token(job):
    path = job.folder() / "token"
    path.write_text(TOKEN + "\n")
    job.configure(PSLITE_TOKEN_FILE=path, PSLITE_LOG_LEVEL="debug")
    no_token = {"PSLITE_TOKEN_FILE": None}
    assert_turned_away(job, [no_token, no_token | {"PSLITE_TOKEN": TOKEN + "2"}], "PSLITE_TOKEN")
    for node in job.launched:
        node.await_exit()
        assert TOKEN not in node.log + str(node.events)


@case(
    "The job has `PSLITE_ALLOW_ANYONE=1` and one node does not, or the reverse",
    "That node fails with `REFUSED`.",
    once=True,
)
def test_open_jobs_are_asked_for(job):
    for is_open in (0, 1):
        job.configure(PSLITE_ALLOW_ANYONE=is_open)
        assert_turned_away(job, [{"PSLITE_ALLOW_ANYONE": 1 - is_open}], "PSLITE_ALLOW_ANYONE")
        job.scheduler.await_exit()


def overhear(job, van=None, **settings):
    """Runs a job over three hosts, and returns what crossed the switch."""
    network = Network(job, 3)
    stop = network.record()
    network.start(network.hosts[1:2], network.hosts[2:], van, **settings)
    assert_ok(job.workers[0].ask("command", ROLES["server"], 0))
    job.start_traffic(largest=4 * KIB)
    job.finish()
    wire = stop()
    assert len(wire) > 4 * KIB
    assert TOKEN.encode() not in wire
    return wire


@case(
    "Someone captures the network traffic of a job",
    "That person can read the values, but cannot read the commands or the token.",
    vans=OVER_IP,
)
def test_wire(job):
    wire = overhear(job, PSLITE_TOKEN=TOKEN)
    assert COMMAND_MARKER not in wire
    assert DATA_MARKER in wire


@case(
    "Someone captures the network traffic of a job that has `PSLITE_ENCRYPT=1`",
    "That person cannot read the values or the commands. Data between hosts goes through the `zmq` "
    "van, whatever its position in `PSLITE_VAN`.",
    vans=WITH_SOCKETS,
)
def test_wire_with_encryption(job):
    vans = f"{job.van},tcp,zmq"
    wire = overhear(job, "zmq", PSLITE_TOKEN=TOKEN, PSLITE_ENCRYPT=1, PSLITE_VAN=vans)
    assert COMMAND_MARKER not in wire
    assert DATA_MARKER not in wire


@case(
    "`PSLITE_ENCRYPT=1` is set together with `PSLITE_ALLOW_ANYONE=1`, or without `zmq` among the "
    "vans",
    "The start fails with `BAD_SETTING`.",
    once=True,
)
def test_encryption_needs_a_token_and_zmq(job):
    job.configure(PSLITE_ENCRYPT=1)
    failed = job.launch("worker", PSLITE_VAN="zmq", PSLITE_ALLOW_ANYONE=1).expect("start")
    assert_fails(failed, "BAD_SETTING", "PSLITE_ENCRYPT", "PSLITE_ALLOW_ANYONE")
    failed = job.launch("worker", PSLITE_VAN="shm,tcp", PSLITE_TOKEN=TOKEN).expect("start")
    assert_fails(failed, "BAD_SETTING", "PSLITE_ENCRYPT", "zmq")


@case(
    "Only some nodes set `PSLITE_ENCRYPT=1`",
    "A node whose setting differs from the scheduler's fails with `REFUSED`.",
    vans=("zmq",),
)
def test_encryption_is_all_or_none(job):
    job.configure(PSLITE_ENCRYPT=1, PSLITE_TOKEN=TOKEN)
    assert_turned_away(job, [{"PSLITE_ENCRYPT": 0}], "PSLITE_ENCRYPT")
