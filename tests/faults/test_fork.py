"""Processes that fork."""

import os
import socket

from faults.cases import case
from faults.job import LATENESS, MIB, PEER_TIMEOUT, SHORT_TIMEOUT
from faults.process import PATIENCE, assert_ok


@case("A node's process forks", "The parent is unharmed. A call in the child fails with `FORKED`.")
def test_fork(job):
    job.start()
    job.start_traffic(pause_ms=1)
    server, worker = job.servers[0], job.workers[0]
    for _ in range(3):
        worker.send(server, size=MIB, command=20, count=2)
        for node in job.nodes():
            assert node.ask("fork", 0)["result"] == 0
        assert_ok(worker.ask("wait"))
    # Children that hold copies of every descriptor must not keep the job from finishing.
    for node in job.nodes():
        node.ask("fork", 2 * PATIENCE)
    job.assert_undisturbed()
    job.finish()
    # Nor may they keep the next job from the scheduler's port.
    socket.create_server(("127.0.0.1", job.port)).close()


@case(
    "A child outlives its killed parent",
    "It holds the sockets open, so the death is found by `PSLITE_PEER_TIMEOUT`.",
)
def test_child_outlives_parent(job):
    job.start(2, 2, **SHORT_TIMEOUT)
    job.start_traffic()
    victims = [job.servers[1], job.workers[1]]
    for victim in victims:
        victim.ask("fork", 2 * PATIENCE)
    deadline = max(victim.kill() for victim in victims) + PEER_TIMEOUT + LATENESS
    for victim in victims:
        job.await_loss(victim, deadline)
    job.await_traffic()
    for node in job.nodes():
        node.tell("finish")
    assert {node.expect("finish")["status"] for node in job.nodes()} == {"PEER_LOST"}


@case(
    "A node's process runs another program, or is killed",
    "The program inherits none of the library's descriptors, and no file is left in `/dev/shm`.",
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
