"""Broken links and partitions between living nodes."""

import time

from faults.cases import OVER_IP, WITH_SOCKETS, case
from faults.job import (
    AMPLE_TIMEOUT,
    BRIEF_SILENCE,
    HOST,
    LATENESS,
    MIB,
    PEER_TIMEOUT,
    SHORT_TIMEOUT,
)
from faults.network import Network
from faults.process import NEVER_ANSWER, ROLES, assert_fails, assert_ok, wait_until
from faults.relay import Relay


@case(
    "A data link breaks while both of its nodes are alive",
    "The requests on that link fail with `LINK_BROKEN`. Each one has a fate, and none is handled "
    "twice. The worker makes a new link on the same van.",
    vans=WITH_SOCKETS,
)
def test_broken_link(job):
    job.start(PSLITE_VAN=f"{job.van},{'tcp' if job.van == 'zmq' else 'zmq'}")
    job.start_traffic(pause_ms=0)
    server, worker = job.servers[0], job.workers[0]
    for number, side in enumerate([worker, server] * 2):
        worker.send(server, command=NEVER_ANSWER)
        server.await_handled(number + 1)
        assert side.ask("cut", job.port)["count"] > 0
        assert assert_fails(worker.ask("wait"), "LINK_BROKEN", "server 0 at ")["unknown"] == 1
        job.await_traffic()
        job.assert_van(job.van)
        assert server.handled() == number + 1
    assert not any(node.reported("lost") for node in job.nodes())
    job.finish()


def await_van(job, van):
    worker, server = job.workers[0], job.servers[0]
    wait_until(lambda: worker.peer(server)["van"] == van, f"the link is on {van}")


@case(
    "The preferred van cannot reach a server at the start, but can later",
    "The worker starts on the next van. It then moves to the preferred one, and says so once. No "
    "request fails or changes its order, and an unanswered request does not delay the move.",
    vans=OVER_IP,
)
def test_return_to_the_preferred_van(job):
    network, port = Network(job, 2), 9000
    other = "tcp" if job.van == "zmq" else "zmq"
    lift = network.block_port(port)
    settings = {"PSLITE_VAN": f"{job.van},{other}", "PSLITE_PORT": port}
    network.start(network.hosts[:1], network.hosts[1:], van=other, **settings, **AMPLE_TIMEOUT)
    server, worker = job.servers[0], job.workers[0]
    worker.send(server, command=NEVER_ANSWER, deadline=3600)
    job.start_traffic(pause_ms=0)
    lift()
    await_van(job, job.van)
    job.assert_undisturbed()
    worker.await_log(f"has returned from {other} to {job.van}")
    assert worker.log.count("has returned") == 1
    server.kill()
    assert_fails(worker.ask("wait"), "PEER_LOST")


@case(
    "One van stops reaching a server, and another van in `PSLITE_VAN` still does",
    "The requests on the old link fail with `LINK_BROKEN`. The worker goes on over the other van,"
    " and no node counts as lost.",
    vans=("tcp",),
)
def test_going_on_over_the_next_van(job):
    network, port = Network(job, 2), 9000
    settings = {"PSLITE_VAN": "tcp,zmq", "PSLITE_PORT": port}
    network.start(network.hosts[:1], network.hosts[1:], **settings, **AMPLE_TIMEOUT)
    server, worker = job.servers[0], job.workers[0]
    assert_ok(worker.push(server))
    lift = network.block_port(port)
    assert_fails(worker.push(server), "LINK_BROKEN", "over tcp")
    assert_ok(worker.push(server))
    job.assert_van("zmq")
    worker.await_log("on zmq, which may be slower")
    job.start_traffic()
    lift()
    await_van(job, "tcp")
    job.assert_undisturbed()
    job.finish()


@case(
    "A host is cut off from the network",
    "The nodes on both sides of the cut know within `PSLITE_PEER_TIMEOUT`. The rest of the job "
    "continues.",
    vans=OVER_IP,
)
def test_cut_off_host(job):
    network = Network(job, 4)
    network.start(network.hosts[1:3], network.hosts[3:], **SHORT_TIMEOUT)
    job.start_traffic()
    victim, worker = job.servers[1], job.workers[0]
    network.hosts[2].unplug()
    deadline = time.monotonic() + PEER_TIMEOUT + LATENESS
    assert_fails(worker.push(victim), None, f"server 1 at {network.hosts[2].address}")
    job.await_loss(victim, deadline)
    assert victim.hear("lost", job.scheduler) <= deadline
    job.await_traffic(but=[victim])
    assert_fails(victim.ask("finish"), "PEER_LOST")
    job.finish(lost=victim)


@case(
    "A worker and a server cannot reach each other, but both reach the scheduler",
    "The worker cannot make a new link, so it counts that server as lost. The worker's requests to "
    "that server fail. Other pairs of nodes continue.",
    vans=OVER_IP,
)
def test_cut_between_two_hosts(job):
    network = Network(job, 5)
    network.start(network.hosts[1:3], network.hosts[3:], **SHORT_TIMEOUT)
    job.start_traffic()
    server, worker = job.servers[0], job.workers[0]
    network.hosts[1].cut_from(network.hosts[3])
    deadline = time.monotonic() + PEER_TIMEOUT + LATENESS
    assert assert_fails(worker.push(server), None, "server 0 at ")["time"] <= deadline
    assert worker.hear("lost", server) <= deadline
    assert_fails(worker.push(server), "PEER_LOST", "server 0 at ")
    worker.await_traffic(job.servers[1])
    job.workers[1].await_traffic(server)
    for node in job.nodes():
        node.tell("finish")
    assert_fails(worker.expect("finish"), "PEER_LOST", "server 0 at ")


@case(
    "The scheduler's host is cut off from the network",
    "Within `PSLITE_PEER_TIMEOUT`, the job reacts as if the scheduler had been killed.",
    vans=WITH_SOCKETS,
)
def test_cut_off_scheduler(job):
    network = Network(job, 2)
    network.start(network.hosts[1:], network.hosts[1:], **SHORT_TIMEOUT)
    job.start_traffic()
    network.hosts[0].unplug()
    job.await_loss(job.scheduler, time.monotonic() + PEER_TIMEOUT + LATENESS)
    assert_fails(job.workers[0].ask("barrier", ROLES["worker"]), "PEER_LOST", "scheduler")
    job.await_traffic()
    assert_fails(job.scheduler.ask("finish"), "PEER_LOST")
    job.finish(lost=job.scheduler)


@case(
    "The network is down for much less than `PSLITE_PEER_TIMEOUT`",
    "Requests complete late, and nothing fails.",
    vans=OVER_IP,
)
def test_brief_outage(job):
    network = Network(job, 3)
    network.start(network.hosts[1:2], network.hosts[2:], **AMPLE_TIMEOUT)
    job.start_traffic()
    network.hosts[1].unplug()
    time.sleep(BRIEF_SILENCE)
    network.hosts[1].plug()
    job.assert_undisturbed()
    job.finish()


@case(
    "A link is saturated for longer than `PSLITE_PEER_TIMEOUT`",
    "No node counts as lost, even if sending `PSLITE_WINDOW` bytes takes longer than that timeout.",
    vans=OVER_IP,
)
def test_saturated_link(job):
    network = Network(job, 3)
    network.start(network.hosts[1:2], network.hosts[2:], **SHORT_TIMEOUT)
    network.hosts[2].throttle(f"{int(3 * MIB * 8 / PEER_TIMEOUT)}bit")
    assert_ok(job.workers[0].push(job.servers[0], size=3 * MIB, count=2))
    assert not any(node.reported("lost") for node in job.nodes())
    job.finish()


@case(
    "Some nodes share a host, and other nodes do not",
    "Each pair of nodes uses the first van that works for that pair, such as `shm` within a host "
    "and `tcp` between hosts.",
    vans=("shm",),
)
def test_vans_are_chosen_per_pair(job):
    network = Network(job, 2)
    network.start(network.hosts, network.hosts[1:], van="", PSLITE_VAN="shm,tcp")
    assert [job.workers[0].peer(server)["van"] for server in job.servers] == ["tcp", "shm"]
    job.start_traffic()
    job.workers[0].ask("cut", job.port)
    wait_until(lambda: job.workers[0].peer(job.servers[1])["van"] == "shm", "shm is back")
    job.await_traffic()
    job.finish()


@case(
    "A firewall resets a node's connection to the scheduler",
    "The node connects again, and both ends repeat the messages that were lost. Nothing fails, "
    "even if only one end was told of the reset.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_reset_connection_to_the_scheduler(job):
    port = job.free_port()
    relay = Relay(job, (HOST, port), (HOST, job.port))
    job.configure(1, 2)
    behind = [job.launch("server", DMLC_PS_ROOT_PORT=port)]
    behind += [job.launch("worker", DMLC_PS_ROOT_PORT=port, PSLITE_RANK=0)]
    job.gather([job.launch("scheduler"), job.launch("worker", PSLITE_RANK=1), *behind])
    job.start_traffic()
    for told in ({}, {"caller": False}, {"callee": False}):
        accepted, swallowed = relay.accepted, relay.swallowed
        relay.swallow()
        job.workers[0].tell("barrier", ROLES["worker"])
        job.workers[1].tell("command", ROLES["server"], 0)
        job.workers[1].tell("barrier", ROLES["worker"])
        wait_until(lambda least=swallowed + 150: relay.swallowed > least, "messages are lost")
        relay.reset(**told)
        assert_ok(job.workers[1].expect("command"))
        for worker in job.workers:
            assert_ok(worker.expect("barrier"))
        assert relay.accepted == accepted + len(behind)
    time.sleep(2)
    job.assert_undisturbed()
    job.finish()


@case(
    "A link breaks, and a handler on its server then runs for longer than `PSLITE_PEER_TIMEOUT`",
    "The worker makes a new link when the handler returns. No node counts as lost.",
    vans=WITH_SOCKETS,
)
def test_broken_link_and_slow_handler(job):
    job.start(**SHORT_TIMEOUT)
    server, worker = job.servers[0], job.workers[0]
    worker.send(server, command=int((PEER_TIMEOUT + 2) * 1000))
    server.await_handled(1)
    assert server.ask("cut", job.port)["count"] > 0
    assert_fails(worker.ask("wait"), "LINK_BROKEN")
    assert_ok(worker.push(server))
    assert not any(node.reported("lost") for node in job.nodes())
    job.finish()


@case(
    "Workers with many threads connect to a server with one thread, and the first message on each "
    "connection is late",
    "The server keeps all of those connections open.",
    vans=("tcp",),
)
def test_many_links_greet_late(job):
    port, workers, threads = job.free_port(), 3, 48
    relay = Relay(job, ("127.0.0.2", port), ("127.0.0.3", port), hold_until=workers * threads)
    job.configure(1, workers)
    addresses = {"DMLC_NODE_HOST": "127.0.0.2", "PSLITE_LISTEN_HOST": "127.0.0.3"}
    nodes = [job.launch("scheduler"), job.launch("server", PSLITE_PORT=port, **addresses)]
    job.gather(nodes + [job.launch("worker", PSLITE_THREADS=threads) for _ in range(workers)])
    assert relay.accepted == workers * threads
    job.finish()


@case(
    "A switch drops large packets that the MTU of the hosts allows",
    "The link falls silent at the first large value. The error message names the MTU, and gives a "
    "command that tests it.",
    vans=OVER_IP,
)
def test_switch_with_a_smaller_mtu(job):
    network = Network(job, 2)
    for host in network.hosts:
        host.exceed_mtu()
    network.start(network.hosts[:1], network.hosts[1:], **SHORT_TIMEOUT)
    server, worker = job.servers[0], job.workers[0]
    assert_ok(worker.push(server))
    assert_fails(worker.push(server, size=MIB), "PEER_LOST", "MTU of the route to it is 9000")
    server.await_log("ping -M do -s 8972")


@case(
    "A firewall silently drops the packets of one connection to the scheduler",
    "The node makes a new connection after 3 s of silence. Nothing fails.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_dropped_connection_to_the_scheduler(job):
    port = job.free_port()
    relay = Relay(job, (HOST, port), (HOST, job.port))
    worker = job.launch("worker", DMLC_PS_ROOT_PORT=port)
    job.gather([job.launch("scheduler"), job.launch("server"), worker])
    accepted = relay.accepted
    time.sleep(4)
    assert relay.accepted == accepted
    relay.swallow()
    assert_ok(worker.ask("barrier", ROLES["worker"]))
    assert relay.accepted > accepted
    assert not any(node.reported("lost") for node in job.nodes())
    job.finish()


@case(
    "A node's connection to the scheduler is reset during a network outage",
    "The node tries to connect again for up to `PSLITE_PEER_TIMEOUT`. Nothing fails, unless the "
    "scheduler has seen the reset too.",
    vans=("tcp",),
)
def test_reset_during_an_outage(job):
    network = Network(job, 2)
    network.start(network.hosts[1:], network.hosts[1:])
    worker = job.workers[0]
    network.hosts[0].ip("address flush dev eth0")
    # For a moment the nodes' own host has the scheduler's address, and resets their connections.
    # New ones get no answer.
    mute = network.hosts[1].open_socket()
    mute.bind(("0.0.0.0", job.port))
    mute.listen()
    network.hosts[1].ip(f"address add {network.hosts[0].address}/32 dev lo")
    time.sleep(0.9)
    network.hosts[1].ip(f"address delete {network.hosts[0].address}/32 dev lo")
    time.sleep(3)
    network.hosts[0].ip(f"address add {network.hosts[0].address}/24 dev eth0")
    assert_ok(worker.ask("barrier", ROLES["worker"]))
    assert not any(node.reported("lost") for node in job.nodes())
    job.finish()


@case(
    "A switch that drops large packets lies between a node and the scheduler",
    "The job starts, because connections to the scheduler use small packets.",
    vans=("tcp",),
)
def test_large_request_to_join(job):
    network = Network(job, 2)
    for host in network.hosts:
        host.exceed_mtu()
    first, second = network.hosts
    server = second.launch("server", PSLITE_THREADS=32)
    job.gather([first.launch("scheduler"), server, second.launch("worker")])
    job.finish()
