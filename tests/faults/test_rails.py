"""Jobs on several rails. The traffic checks every byte, and the server counts every request."""

import json
import subprocess

from faults.cases import case
from faults.job import MIB, PEER_TIMEOUT, SHORT_TIMEOUT
from faults.network import Network
from faults.process import assert_fails, assert_ok, wait_until

DOWN = "is down: "


class Rails:
    """Two hosts with a switch for each rail. A further network leads to the scheduler."""

    def __init__(self, job, count, share_subnet=False):
        self.job = job
        network = Network(job, 2)
        self.switch = network.switch
        self.server_host, self.worker_host = network.hosts
        for rail in range(count):
            self.switch.ip(f"link add name switch{rail} up type bridge")
            for end, host in enumerate(network.hosts, 1):
                port, name = f"port{rail}-{end}", f"rail{rail}"
                address = f"10.78.0.{10 * rail + end}" if share_subnet else f"10.78.{rail}.{end}"
                self.switch.ip(f"link add name {port} type veth peer name {name} netns {host.name}")
                self.switch.ip(f"link set {port} master switch{rail} up")
                host.ip(f"address add {address}/24 dev {name}")
                host.ip(f"link set {name} up")
                host.throttle("100mbit", name)

    def start(self, server_rails, worker_rails, **settings):
        self.job.configure(PSLITE_LOG_LEVEL="info", **settings)
        server = self.server_host.launch("server", DMLC_INTERFACE=server_rails)
        worker = self.worker_host.launch("worker", DMLC_INTERFACE=worker_rails)
        self.job.gather([self.server_host.launch("scheduler"), server, worker])
        self.job.start_traffic(largest=2 * MIB, pause_ms=0)
        return server, worker

    def sent(self, host, rail):
        command = ["ip", "-n", host.name, "-json", "-stats", "link", "show", f"rail{rail}"]
        return json.loads(subprocess.check_output(command))[0]["stats64"]["tx"]["bytes"]

    def await_values(self, *rails):
        """Waits until each of the rails has carried values in both directions."""
        ends = [(host, rail) for host in (self.server_host, self.worker_host) for rail in rails]
        goals = {end: self.sent(*end) + MIB for end in ends}
        wait_until(
            lambda: all(self.sent(*end) > goal for end, goal in goals.items()),
            f"the rails {rails} carry values",
        )

    def finish(self):
        self.job.assert_undisturbed()
        self.job.finish()


@case(
    "Two nodes list different rails, or list them in another order",
    "The rails pair by subnet, and the link uses each pair.",
    vans=("tcp",),
)
def test_rails_pair_by_subnet(job):
    rails = Rails(job, 3)
    server, worker = rails.start("rail0,rail1,rail2", "rail2, rail1")
    rails.await_values(1, 2)
    assert rails.sent(rails.worker_host, 0) < MIB // 16
    rails.finish()
    assert DOWN not in server.log + worker.log


@case(
    "Several rails share one subnet",
    "The rails pair by position, and the values of each leave by its own interface.",
    vans=("tcp",),
)
def test_rails_in_one_subnet(job):
    rails = Rails(job, 2, share_subnet=True)
    for host in (rails.server_host, rails.worker_host):
        script = "for name in /proc/sys/net/ipv4/conf/*; do echo 2 >$name/rp_filter; done"
        subprocess.run([*host.prefix, "sh", "-c", script], check=True)
    rails.start("rail0,rail1", "rail0,rail1")
    rails.await_values(0, 1)
    rails.finish()


@case(
    "Only one of two nodes lists several rails",
    "Their link uses the rail that is in the other node's subnet.",
    vans=("tcp",),
)
def test_one_rail_meets_several(job):
    rails = Rails(job, 2)
    for lists in (("rail0,rail1", "rail1"), ("rail1", "rail0,rail1")):
        rails.start(*lists)
        rails.await_values(1)
        assert rails.sent(rails.worker_host, 0) < MIB // 16
        rails.finish()
        job.scheduler.await_exit()


@case(
    "A rail goes down in mid-transfer, at either end or in between",
    "The job continues on the other rails, and no request is lost or repeated. Each node warns "
    "once, and uses the rail again when it returns.",
    vans=("tcp",),
)
def test_lost_rail(job):
    rails = Rails(job, 2)
    server, worker = rails.start("rail0,rail1", "rail0,rail1")
    job.open_groups()
    failures = [
        (0, rails.worker_host, "link set rail0 down", "link set rail0 up"),
        (1, rails.server_host, "link set rail1 down", "link set rail1 up"),
        (0, rails.switch, "link set port0-1 nomaster", "link set port0-1 master switch0"),
    ]
    for count, (rail, place, cut, mend) in enumerate(failures, 1):
        rails.await_values(0, 1)
        place.ip(cut)
        job.assert_groups_work()
        for node in (server, worker):
            wait_until(lambda n=node, c=count: n.log.count(DOWN) == c, f"{node} warns")
            assert f"the rail rail{rail} {DOWN}" in node.log
        rails.await_values(1 - rail)
        place.ip(mend)
        for node in (server, worker):
            wait_until(lambda n=node, c=count: n.log.count("in use again") == c, "the rail returns")
    rails.await_values(0, 1)
    rails.finish()
    assert server.log.count(DOWN) == worker.log.count(DOWN) == len(failures)


@case(
    "The rail on which the nodes have reached the scheduler goes down",
    "The nodes reach the scheduler over another rail, and no node counts as lost.",
    vans=("tcp",),
)
def test_lost_rail_of_the_scheduler(job):
    rails = Rails(job, 2)
    job.configure(DMLC_PS_ROOT_URI="10.78.0.1", DMLC_INTERFACE="rail0,rail1")
    _, worker = rails.start("rail0,rail1", "rail0,rail1")
    rails.await_values(0, 1)
    rails.switch.ip("link set port0-1 nomaster")
    worker.await_log("made again at 10.78.1.1")
    rails.switch.ip("link set port0-1 master switch0")
    rails.await_values(0, 1)
    rails.worker_host.ip("link set rail1 down")
    worker.await_log("made again at 10.78.0.1")
    rails.finish()


@case(
    "A listed rail is down when a node starts",
    "The node warns, and starts on the other rails. On `tcp`, the rail joins when it comes up.",
    vans=("tcp",),
)
def test_rail_down_at_the_start(job):
    rails = Rails(job, 3)
    rails.server_host.ip("link set rail0 down")
    rails.worker_host.ip("link set rail1 down")
    server, worker = rails.start("rail0,rail1,rail2", "rail0,rail1,rail2")
    assert 'lists "rail0", but that interface is down' in server.log
    worker.await_log(f"the rail rail1 {DOWN}")
    rails.server_host.ip("link set rail0 up")
    rails.worker_host.ip("link set rail1 up")
    rails.await_values(0, 1, 2)
    rails.finish()


@case(
    "A server on several rails is in a long handler, or dies",
    "No rail counts as down. The requests wait for the handler, and fail when the server dies.",
    vans=("tcp",),
)
def test_slow_or_dead_server_on_rails(job):
    rails = Rails(job, 2)
    server, worker = rails.start("rail0,rail1", "rail0,rail1", **SHORT_TIMEOUT)
    assert_ok(worker.push(server, size=MIB, command=1000 * (PEER_TIMEOUT + 1)))
    job.assert_undisturbed()
    server.kill()
    worker.hear("lost", server)
    assert_fails(worker.push(server), "PEER_LOST")
    job.finish(lost=server)
    assert DOWN not in server.log + worker.log
