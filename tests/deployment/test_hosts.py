"""Jobs across network namespaces, which stand for hosts."""

import json

from faults.network import Network
from faults.process import wait_until


def test_pairs_on_one_host_share_memory_and_the_others_use_tcp(build, run, job):
    hosts = Network(job, 3).hosts
    job.configure(2, 3, PSLITE_VAN=None)
    nodes = [hosts[0].launch("scheduler")]
    nodes += [hosts[rank].launch("server", PSLITE_RANK=rank) for rank in range(2)]
    nodes += [hosts[rank].launch("worker", PSLITE_RANK=rank) for rank in range(3)]
    job.gather(nodes, van="")
    expected = [["shm", "tcp"], ["tcp", "shm"], ["tcp", "tcp"]]
    assert [[w.peer(s)["van"] for s in job.servers] for w in job.workers] == expected
    assert [[s.peer(w)["van"] for s in job.servers] for w in job.workers] == expected
    job.start_traffic()

    def shows_the_vans():
        address = f"{hosts[0].address}:{job.port}"
        result = run(*hosts[2].prefix, build / "bin/pslite", "status", "--json", address)
        vans = [node["vans"] for node in json.loads(result.stdout)["nodes"][1:]]
        return vans == [{"shm": 1, "tcp": 1}] * 2 + [{"tcp": 2}] + [{"shm": 1, "tcp": 2}] * 2

    wait_until(shows_the_vans, "pslite status shows each node's vans")
    job.assert_undisturbed()
    job.finish()


def test_ranks_follow_byteps_ordered_hosts(job):
    hosts = Network(job, 3).hosts
    ordered = [hosts[1], hosts[2], hosts[0]]
    job.configure(3, 3)
    scheduler = hosts[0].launch(
        "scheduler", BYTEPS_ORDERED_HOSTS=",".join(host.address for host in ordered)
    )
    nodes = {host: [host.launch("server"), host.launch("worker")] for host in hosts}
    job.gather([scheduler, *(node for pair in nodes.values() for node in pair)])
    assert [[node.rank for node in nodes[host]] for host in ordered] == [[0, 0], [1, 1], [2, 2]]
