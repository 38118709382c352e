"""Processes that fork."""

import os
import socket

from faults.cases import WITH_SOCKETS, case
from faults.job import MIB
from faults.process import PATIENCE, assert_ok, descriptors_of, wait_until


def sockets_of(process):
    return [what for what in descriptors_of(process).values() if what.startswith("socket:")]


@case(
    "A node's process forks",
    "The parent continues unharmed. A call to the library in the child fails with `FORKED`.",
)
def test_fork(job):
    job.start()
    job.start_traffic(pause_ms=1)
    server, worker = job.servers[0], job.workers[0]
    for _ in range(3):
        worker.send(server, size=MIB, command=20, count=2)
        for node in job.nodes():
            assert node.ask("fork", 0)["result"] == 0
        assert_ok(worker.ask("wait"))
    # Children that live on must not keep the job from finishing.
    for node in job.nodes():
        node.ask("fork", 2 * PATIENCE)
    job.assert_undisturbed()
    job.finish()
    # Nor may they keep the next job from the scheduler's port.
    socket.create_server(("127.0.0.1", job.port)).close()


@case(
    "A node is killed, and its forked child stays alive",
    "The child holds none of the library's sockets. The job learns of the node's death as quickly "
    "as usual, and the node's ports become free.",
)
def test_child_outlives_parent(job):
    job.start(2, 2)
    job.start_traffic()
    for victim in (job.servers[1], job.workers[1], job.scheduler):
        child = victim.ask("fork", 2 * PATIENCE)["child"]
        if job.van != "fabric":  # libfabric's own sockets stay open
            wait_until(
                lambda child=child: not sockets_of(child), f"the child of {victim} has no socket"
            )
        victim.kill()
        job.await_loss(victim)
    socket.create_server(("127.0.0.1", job.port)).close()
    job.await_traffic()
    for node in job.nodes():
        node.tell("finish")
    assert {node.expect("finish")["status"] for node in job.nodes()} == {"PEER_LOST"}


@case(
    "A node's process runs another program, or is killed",
    "The other program inherits none of the library's file descriptors. No file is left in "
    "`/dev/shm`.",
    vans=("rdma", *WITH_SOCKETS),  # libfabric opens its sockets without close-on-exec
)
def test_nothing_is_inherited_or_left(job):
    job.start()
    job.start_traffic()
    for node in job.nodes():
        assert "/dev/shm" not in (node.proc / "maps").read_text()
        for number, target in node.descriptors().items():
            info = (node.proc / f"fdinfo/{number}").read_text().split()
            flags = int(info[info.index("flags:") + 1], 8)
            assert number <= 2 or flags & os.O_CLOEXEC, f"{node} would pass on {target}"
    job.finish()
