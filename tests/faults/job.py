"""A job of real processes. Leaving its `with` block checks that none crashed, leaked or hangs."""

import contextlib
import os
import tempfile
from pathlib import Path

from ports import held_port

from faults.process import (
    ALL_REDUCE,
    BROADCAST,
    PACE,
    PROGRAM,
    ROLES,
    ROUND,
    Node,
    assert_fails,
    assert_ok,
)
from faults.stalls import start_watching

HOST = os.environ.get("PSLITE_TEST_HOST") or "127.0.0.1"
KIB = 1 << 10
MIB = 1 << 20

# For the cases about silence. The others keep the default, so that no timeout can help them.
PEER_TIMEOUT = max(5, 3 * PACE)
SHORT_TIMEOUT = {"PSLITE_PEER_TIMEOUT": PEER_TIMEOUT}
# A silence of a second, and a timeout that leaves a busy machine time to end it.
BRIEF_SILENCE = 1 * PACE
AMPLE_TIMEOUT = {"PSLITE_PEER_TIMEOUT": 12 * PACE}
# What a busy machine may add to a timeout before the news reaches a callback.
LATENESS = max(4, PACE)


class JobError(AssertionError):
    """Carries what every node of the job said."""


class Job:
    def __init__(self, van):
        start_watching()
        self.van = van
        self.cleanup = contextlib.ExitStack()
        self.port = self.free_port()
        self.settings = {
            "DMLC_NUM_SERVER": 1,
            "DMLC_NUM_WORKER": 1,
            "DMLC_PS_ROOT_URI": HOST,
            "DMLC_PS_ROOT_PORT": self.port,
            "PSLITE_JOB_ID": f"job-{self.port}",
            "PSLITE_VAN": van,
        }
        self.launched = []
        self.scheduler = None
        self.servers = []
        self.workers = []
        self.traffic = None

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        with self.cleanup:
            try:
                if error is None:
                    for node in self.launched:
                        node.await_exit()
            except AssertionError as found:
                error = found
            finally:
                for node in self.launched:
                    node.destroy()
        if isinstance(error, Exception):
            told = "\n".join(node.describe() for node in self.launched[-12:])
            raise JobError(f"{error}\n{told}") from error

    def free_port(self):
        return self.cleanup.enter_context(held_port())

    def folder(self):
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))

    def configure(self, servers=1, workers=1, **settings):
        self.settings |= {"DMLC_NUM_SERVER": servers, "DMLC_NUM_WORKER": workers} | settings

    def launch(self, role, prefix=(), command=(PROGRAM,), **settings):
        """A setting of None is left out."""
        node = Node(role, self.settings | {"DMLC_ROLE": role} | settings, prefix, command)
        self.launched.append(node)
        return node

    def forget_ended(self, but_last=3):
        """Forgets nodes that have been checked, so that a failure describes those that matter."""
        ended = [node for node in self.launched if node.process.returncode is not None]
        for node in ended[:-but_last]:
            self.launched.remove(node)

    def connect(self, **settings):
        """Starts a guest, which is told neither the counts nor the job's id."""
        unknown = dict.fromkeys(
            ["DMLC_ROLE", "DMLC_NUM_SERVER", "DMLC_NUM_WORKER", "PSLITE_JOB_ID"]
        )
        guest = self.launch("guest", **unknown, FAULT_NODE_IS_GUEST=1, **settings)
        guest.await_start()
        return guest

    def launch_all(self, **settings):
        counts = {
            "scheduler": 1,
            "server": self.settings["DMLC_NUM_SERVER"],
            "worker": self.settings["DMLC_NUM_WORKER"],
        }
        return [self.launch(role, **settings) for role in counts for _ in range(counts[role])]

    def gather(self, nodes, van=None):
        """Waits until the nodes have started, and checks their van unless `van` is ""."""
        for node in nodes:
            node.await_start()
        ranked = sorted(nodes, key=lambda node: node.rank)
        (self.scheduler,) = (node for node in ranked if node.role == "scheduler")
        self.servers = [node for node in ranked if node.role == "server"]
        self.workers = [node for node in ranked if node.role == "worker"]
        if van != "":
            self.assert_van(van or self.van)

    def assert_van(self, van):
        assert {w.peer(s)["van"] for w in self.workers for s in self.servers} == {van}

    def start(self, servers=1, workers=1, **settings):
        self.configure(servers, workers, **settings)
        self.gather(self.launch_all())

    def nodes(self, but=()):
        everyone = [self.scheduler, *self.servers, *self.workers]
        return [node for node in everyone if node not in but and not node.killed]

    def start_traffic(self, largest=MIB, pause_ms=20):
        self.traffic = (largest // PACE, pause_ms * PACE)
        for worker in self.workers:
            worker.ask("traffic", *self.traffic)
        self.await_traffic()

    def await_traffic(self, but=()):
        living = self.nodes(but)
        for worker in self.workers:
            for server in self.servers:
                if worker in living and server in living:
                    worker.await_traffic(server)

    def meet_workers(self):
        for worker in self.workers:
            worker.tell("barrier", ROLES["worker"])
        for worker in self.workers:
            assert_ok(worker.expect("barrier"))

    def open_groups(self):
        for worker in self.workers:
            assert_ok(worker.ask("open"))

    def assert_groups_work(self):
        for kind in (ALL_REDUCE, BROADCAST, ROUND):
            for worker in self.workers:
                worker.begin(kind, 100_000)
            for worker in self.workers:
                assert_ok(worker.ask("end"))

    def assert_undisturbed(self):
        """Traffic flows, no request has failed, and nobody was taken for lost."""
        self.await_traffic()
        for worker in self.workers:
            for server in self.servers:
                progress = worker.progress(server)
                assert (progress["lost"], progress["broken"]) == (0, 0)
        assert not any(node.reported("lost") for node in self.nodes())

    def await_loss(self, victim, deadline=None):
        for node in self.nodes(but=[victim]):
            heard = node.hear("lost", victim)
            assert deadline is None or heard <= deadline, f"{node} is {heard - deadline:.2f} s late"
            assert node.peer(victim)["lost"]

    def replace(self, victim, prefix=(), **settings):
        """Starts a node in place of a lost one, and waits until the others are told."""
        node = self.launch(victim.role, prefix, **settings)
        started = node.await_start()
        assert node.rank == victim.rank
        assert started["incarnation"] == victim.reported("start")[0]["incarnation"] + 1
        (self.servers if node.role == "server" else self.workers)[node.rank] = node
        for other in self.nodes(but=[node]):
            other.hear("replaced", node)
        return node

    def finish(self, lost=None, but=()):
        """Finishes the living nodes. With `lost`, each must fail and name that node."""
        nodes = self.nodes(but=[lost, *but])
        for node in nodes:
            node.tell("finish")
        for node in nodes:
            if lost:
                assert_fails(node.expect("finish"), "PEER_LOST", str(lost))
            else:
                assert_ok(node.expect("finish"))

    def exchange_and_finish(self):
        self.start_traffic(pause_ms=1)
        self.finish()


def sum_and_finish(joints):
    """For the joint nodes of one launch."""
    for node in joints:
        node.await_start()
        assert_ok(node.ask("open"))
        node.begin(ALL_REDUCE, 100_000)
    for node in joints:
        assert_ok(node.ask("end"))
        node.tell("finish")
    for node in joints:
        assert_ok(node.expect("finish"))
