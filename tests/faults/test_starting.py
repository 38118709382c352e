"""Jobs that don't start as planned."""

import contextlib
import os
import socket
import tempfile
import time
from pathlib import Path

from faults.cases import OVER_IP, WITH_SOCKETS, case
from faults.job import HOST, PEER_TIMEOUT, SHORT_TIMEOUT
from faults.network import Namespace
from faults.process import PACE, assert_fails, assert_ok, wait_until

BRIEF_START = {"PSLITE_START_TIMEOUT": 3 * PACE}


def launch_all_but_a_worker(job):
    job.configure(1, 2)
    nodes = [job.launch("scheduler"), job.launch("server"), job.launch("worker", PSLITE_RANK=0)]
    for node in nodes:
        node.await_log("1 of 2 workers")
    return nodes


@case(
    "A node is late",
    'Every few seconds, the other nodes log what they are waiting for, as in "1 of 2 workers have '
    'joined".',
    once=True,
)
def test_late_node(job):
    nodes = launch_all_but_a_worker(job)
    job.gather([*nodes, job.launch("worker")])
    job.exchange_and_finish()


@case(
    "A node never joins",
    "After `PSLITE_START_TIMEOUT`, all other nodes fail with `TIMED_OUT`. Their messages say how "
    "many nodes have joined.",
    once=True,
)
def test_missing_node(job):
    job.configure(1, 2, PSLITE_START_TIMEOUT=8 * PACE)
    for node in [job.launch(role) for role in ("scheduler", "server", "worker")]:
        assert_fails(node.expect("start"), "TIMED_OUT", "1 of 2 workers", "PSLITE_START_TIMEOUT")


@case(
    "The scheduler never starts",
    "The nodes log the address at which they look for the scheduler. After `PSLITE_START_TIMEOUT`, "
    "they fail with a message that gives that address.",
    once=True,
)
def test_missing_scheduler(job):
    worker = job.launch("worker", PSLITE_START_TIMEOUT=7)
    worker.await_log(f"{HOST}:{job.port}")
    assert_fails(worker.expect("start"), "TIMED_OUT", "scheduler", f"{HOST}:{job.port}")


@case(
    "A node dies before all others have joined, and the job has a `PSLITE_JOB_ID`",
    "The dead node's place becomes free. The job starts after another node has taken that place.",
    once=True,
)
def test_death_while_joining(job):
    scheduler, server, worker = launch_all_but_a_worker(job)
    worker.kill()
    scheduler.await_log("0 of 2 workers")
    job.gather([scheduler, server, job.launch("worker", PSLITE_RANK=0), job.launch("worker")])
    job.exchange_and_finish()


@case(
    "A node is one too many, asks for a rank that is taken or out of range, or has different "
    "counts of servers and workers",
    "That node fails with `REFUSED`, and its message gives the reason. The job continues.",
    once=True,
)
def test_refused_nodes(job):
    nodes = launch_all_but_a_worker(job)
    for role, settings, words in (
        ("server", {}, ["server"]),
        ("worker", {"PSLITE_RANK": 0}, ["rank", "0"]),
        ("worker", {"DMLC_NUM_WORKER": 3}, ["DMLC_NUM_WORKER", "2", "3"]),
        ("worker", {"DMLC_NUM_SERVER": 4}, ["DMLC_NUM_SERVER", "1", "4"]),
    ):
        assert_fails(job.launch(role, **settings).expect("start"), "REFUSED", *words)
    assert_fails(job.launch("worker", PSLITE_RANK=2).expect("start"), None, "2")
    job.gather([*nodes, job.launch("worker")])
    job.start_traffic()
    for node in [job.launch("worker"), job.launch("server", PSLITE_RANK=0)]:
        assert_fails(node.expect("start"), "REFUSED")
    job.assert_undisturbed()
    job.finish()


@case(
    "The stderr of the scheduler and of every other node is a pipe that nobody reads",
    "The job continues. Each node keeps 256 KiB of messages until the pipe has room, and counts "
    "the messages that it drops.",
    once=True,
)
def test_blocked_stderr(job):
    path = job.folder() / "pipe"
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    job.cleanup.callback(os.close, pipe)
    with contextlib.suppress(BlockingIOError):
        while os.write(pipe, bytes(4096)):
            pass
    job.configure(PSLITE_LOG_LEVEL="debug", **SHORT_TIMEOUT)
    job.gather(job.launch_all(prefix=("sh", "-c", 'exec "$@" 2>"$0"', path)))
    job.start_traffic()
    assert_fails(job.launch("worker").expect("start"), "REFUSED", "too many")
    time.sleep(PEER_TIMEOUT + 1)
    job.assert_undisturbed()
    drained = bytearray()

    def has_the_warning():
        with contextlib.suppress(BlockingIOError):
            drained.extend(os.read(pipe, 1 << 20))
        return b"one worker too many" in drained

    wait_until(has_the_warning, "the scheduler's warning comes")
    job.finish()


def occupy(job, port):
    listener = job.cleanup.enter_context(socket.socket())
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((HOST, port))
    listener.listen()
    return listener


@case(
    "The scheduler's port is in use",
    "The scheduler logs that the port is in use, and takes the port if it becomes free within 5 s. "
    "Otherwise the scheduler fails with a message that names the port.",
    once=True,
)
def test_busy_scheduler_port(job):
    listener = occupy(job, job.port)
    assert_fails(job.launch("scheduler").expect("start"), None, str(job.port), "in use")
    scheduler = job.launch("scheduler")
    scheduler.await_log(f":{job.port} is busy")
    listener.close()
    job.gather([scheduler, job.launch("server"), job.launch("worker")])
    job.exchange_and_finish()


def provider_ports(job):
    """A provider of libfabric may listen on a port of its own for each of the two roles.

    One role gets two as well, because Linux gives listeners an even number of a range's ports.
    """
    return 2 if job.van == "fabric" else 0


@case(
    "The scheduler's port is in the kernel's range of ephemeral ports, and other nodes on its host "
    "start first",
    "Those nodes avoid that port for their own listeners and connections, and the job starts.",
    vans=(*OVER_IP, "fabric"),
)
def test_early_nodes_leave_the_schedulers_port_alone(job):
    for early, late, spare_ports in ("server", "worker", 1), ("worker", "server", 0):
        host = Namespace(job)
        host.hand_out_ports(job.port, job.port + spare_ports + provider_ports(job))
        first = host.launch(early, DMLC_PS_ROOT_URI="127.0.0.1")
        first.await_log("does not answer")
        host.hand_out_ports()
        others = [host.launch(role, DMLC_PS_ROOT_URI="127.0.0.1") for role in ("scheduler", late)]
        job.gather([*others, first])
        job.exchange_and_finish()


@case(
    "The scheduler runs inside a server, and its port is in the kernel's range of ephemeral ports",
    "The server avoids that port for its own listeners, and the job starts.",
    vans=(*OVER_IP, "fabric"),
)
def test_a_server_leaves_its_own_schedulers_port_alone(job):
    job.configure(2, 2, DMLC_PS_ROOT_URI="127.0.0.1", PSLITE_EMBED_SCHEDULER=1)
    host = Namespace(job)
    # The kernel's first choice for a listener is the second port.
    host.hand_out_ports(job.port - 1, job.port + provider_ports(job))
    nodes = [host.launch("joint", PSLITE_RANK=0)]
    nodes[0].await_log("waiting for the job to start")
    host.hand_out_ports()
    nodes.append(host.launch("joint", PSLITE_RANK=1))
    for node in nodes:
        node.await_start()
    for node in nodes:
        node.tell("finish")
    for node in nodes:
        assert_ok(node.expect("finish"))


@case(
    "A server's `PSLITE_PORT` is in use",
    "Every node fails at once with the server's message. If the port came from ps-lite's "
    "`DMLC_PORT` or `PORT`, the server takes another port instead.",
    vans=OVER_IP,
)
def test_busy_data_port(job):
    port = job.free_port()
    occupy(job, port)
    nodes = [job.launch("scheduler"), job.launch("worker")]
    nodes[1].await_log("0 of 1 server")
    for node in [*nodes, job.launch("server", PSLITE_PORT=port)]:
        assert_fails(node.expect("start"), None, str(port), "in use")
        node.await_exit()
    job.start(DMLC_PORT=port)
    job.exchange_and_finish()


def isolate_names(job):
    """Returns a hosts file, and the prefix for nodes that can look up names only there."""
    folder = Path(job.cleanup.enter_context(tempfile.TemporaryDirectory()))
    (folder / "hosts").write_text("127.0.0.1 localhost\n")
    script = 'mount --bind "$0" /etc/hosts && exec "$1"'
    return folder / "hosts", (*Namespace(job).prefix, "sh", "-c", script, folder / "hosts")


@case(
    "The scheduler's name does not resolve",
    "The nodes log the problem and try again. They start when the name resolves. After "
    "`PSLITE_START_TIMEOUT`, they fail with a message that gives the name.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_name_resolves_late(job):
    hosts, prefix = isolate_names(job)
    job.configure(DMLC_PS_ROOT_URI="scheduler.test")
    hasty = job.launch("worker", prefix, **BRIEF_START)
    nodes = job.launch_all(prefix=prefix)
    assert_fails(hasty.expect("start"), None, "scheduler.test", "resolve")
    nodes[-1].await_log("scheduler.test")
    with hosts.open("a") as file:
        file.write("127.0.0.1 scheduler.test\n")
    job.gather(nodes)
    job.exchange_and_finish()


@case(
    "`DMLC_INTERFACE` names an interface that does not exist",
    "The node fails, and its message lists the interfaces that exist.",
    once=True,
)
def test_unknown_interface(job):
    failed = job.launch("server", DMLC_INTERFACE="absent0").expect("start")
    assert_fails(failed, "BAD_SETTING", "DMLC_INTERFACE", "absent0", "lo")


@case(
    "The RDMA device or its port cannot be used",
    "With `PSLITE_VAN=rdma`, the start fails with a message that says why. If `PSLITE_VAN` lists a "
    "further van, the job uses that van after one warning.",
    once=True,
)
def test_unusable_rdma_port(job):
    job.configure(PSLITE_VAN="rdma", PSLITE_RDMA_PORT=200)
    nodes = [job.launch("scheduler"), job.launch("worker")]
    nodes[1].await_log("0 of 1 server")
    for node in [*nodes, job.launch("server")]:
        assert_fails(node.expect("start"), None, "RDMA")
        node.await_exit()
    job.gather(job.launch_all(PSLITE_VAN="rdma,tcp"), van="tcp")
    job.servers[0].await_log("RDMA")
    job.exchange_and_finish()


def limit_descriptors(option, count):
    return ("sh", "-c", f'ulimit {option} {count} && exec "$0"')


@case(
    "A node has too few file descriptors",
    "The node raises its soft limit as far as it needs. If the hard limit is too low, the start "
    "fails with a message that gives the limit and the fix.",
)
def test_few_descriptors(job):
    for role, count in (("scheduler", 8), ("server", 8), ("worker", 7)):
        node = job.launch(role, limit_descriptors("-n", count))
        assert_fails(node.expect("start"), None, "descriptors", "ulimit -n")
    job.configure(2, 2)
    job.gather(job.launch_all(prefix=limit_descriptors("-Sn", 8)))
    job.exchange_and_finish()


@case(
    "A setting has an invalid value",
    "The start fails with `BAD_SETTING`. The message gives the variable, its value, and the values "
    "that are accepted.",
    once=True,
)
def test_nonsense_settings(job):
    for name, value, accepted in (
        ("DMLC_ROLE", "chief", "worker"),
        ("DMLC_NUM_WORKER", "two", "number"),
        ("PSLITE_POOL_SIZE", "64 elephants", "64M"),
    ):
        failed = job.launch("worker", **{name: value}).expect("start")
        assert_fails(failed, "BAD_SETTING", name, value, accepted)


@case(
    "A node dies before all others have joined, and the job has no `PSLITE_JOB_ID`",
    "Every node fails with `PEER_LOST`. This prevents a node of a later job from taking the free "
    "place.",
    once=True,
)
def test_death_while_joining_a_job_without_an_id(job):
    job.configure(PSLITE_JOB_ID=None, SLURM_JOB_ID=7)
    *others, worker = launch_all_but_a_worker(job)
    worker.kill()
    for node in others:
        assert_fails(node.expect("start"), "PEER_LOST", "worker 0", "PSLITE_JOB_ID")


@case(
    "The last node joins just after another node has died",
    "The job does not start with the dead node as a member.",
    once=True,
)
def test_death_just_before_the_last_node(job):
    scheduler, server, worker = launch_all_but_a_worker(job)
    worker.kill()
    last = job.launch("worker", PSLITE_RANK=1)
    scheduler.await_log("Its place is free again")
    job.gather([scheduler, server, last, job.launch("worker")])
    job.exchange_and_finish()
