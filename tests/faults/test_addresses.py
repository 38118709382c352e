"""Addresses, ranks, and settings as launch scripts give them."""

import subprocess

from faults.cases import OVER_IP, WITH_SOCKETS, case
from faults.job import Job, sum_and_finish
from faults.network import Namespace, Network
from faults.process import ROLES, assert_fails
from faults.sockets import listeners


@case(
    "The scheduler's address is a host name or an IPv6 address",
    "The job runs.",
    vans=WITH_SOCKETS,
)
def test_names_and_ipv6(job):
    for host in ("localhost", "::1", "[::1]"):
        job.start(DMLC_PS_ROOT_URI=host)
        assert host == "localhost" or job.workers[0].peer(job.servers[0])["host"] == "::1"
        job.exchange_and_finish()
        job.scheduler.await_exit()


@case(
    "A server listens on one address and advertises another",
    "The server listens on `PSLITE_LISTEN_HOST`, and the workers connect to its `DMLC_NODE_HOST`.",
    vans=OVER_IP,
)
def test_listening_and_advertised_addresses(job):
    host = Namespace(job)
    job.configure(DMLC_PS_ROOT_URI="127.0.0.1")
    server = host.launch("server", DMLC_NODE_HOST="127.0.0.7", PSLITE_LISTEN_HOST="0.0.0.0")
    job.gather([host.launch("scheduler"), server, host.launch("worker")])
    assert job.workers[0].peer(server)["host"] == "127.0.0.7"
    assert {address[0] for _, address in listeners(server)} == {"0.0.0.0"}
    job.exchange_and_finish()


@case(
    "A host has several network interfaces",
    "A node uses the interface that routes to the scheduler, unless `DMLC_INTERFACE` names "
    "another.",
    vans=OVER_IP,
)
def test_choice_of_interface(job):
    first, second = Network(job, 2).hosts
    second.add_other_network("10.66.0.1")
    job.configure(2, 1)
    routed, chosen = second.launch("server"), second.launch("server", DMLC_INTERFACE="aside0")
    job.gather([first.launch("scheduler"), routed, chosen, second.launch("worker")])
    assert job.workers[0].peer(routed)["host"] == second.address
    assert job.workers[0].peer(chosen)["host"] == "10.66.0.1"
    job.exchange_and_finish()


def run_on_both(job, first, second, settings_of_first=(), settings_of_second=()):
    """Each host has a server and a worker, so links go both ways."""
    job.configure(2, 2)
    nodes = [first.launch(role, **dict(settings_of_first)) for role in ROLES]
    nodes += [second.launch(role, **dict(settings_of_second)) for role in ("server", "worker")]
    job.gather(nodes)
    seen = nodes[-1].peer(nodes[1])["host"]
    job.exchange_and_finish()
    assert seen.partition("%")[0] == first.address


@case(
    "The scheduler's host maps its own name to an address that other hosts cannot reach",
    "The job runs on IPv4 and on IPv6, with any default route. To reach a node on that host, each "
    "peer uses the address at which it reached the scheduler.",
    vans=OVER_IP,
)
def test_name_that_leads_elsewhere_on_its_own_host(job):
    for own, is_ipv6 in (("127.0.1.1", False), ("127.0.1.1", True), ("10.66.0.1", False)):
        with Job(job.van) as one:
            first, second = Network(one, 2).hosts
            if is_ipv6:
                first.readdress("fd77::1")
                second.readdress("fd77::2")
            else:
                first.add_other_network("10.66.0.1")
            first.map_name("head", own)
            second.map_name("head", first.address)
            one.settings["DMLC_PS_ROOT_URI"] = "head"
            run_on_both(one, first, second)


@case(
    "The hosts have only link-local IPv6 addresses, on interfaces with different names",
    "The job runs. Each host uses its own interface as the scope of those addresses.",
    vans=OVER_IP,
)
def test_link_local_addresses(job):
    for given in ("fe80::1%right0", "fe80::1%left0", "fe80::1"):
        with Job(job.van) as one:
            first, second = Network(one, 2).hosts
            first.readdress("fe80::1", "left0")
            second.readdress("fe80::2", "right0")
            one.settings["DMLC_PS_ROOT_URI"] = given.replace("right0", "left0")
            run_on_both(one, first, second, (), {"DMLC_PS_ROOT_URI": given})


@case(
    "Rank 0 has `MASTER_ADDR=localhost` or `0.0.0.0`, and the other hosts have the real address of "
    "rank 0",
    "The job runs.",
    vans=OVER_IP,
)
def test_rank_0_names_itself_differently(job):
    hosts = Network(job, 2).hosts
    hosts[0].add_other_network("10.66.0.1")
    job.settings = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "PSLITE_VAN": job.van}
    for port, own in enumerate(("localhost", "0.0.0.0"), 29500):
        ranks = [
            host.launch("joint", RANK=rank, MASTER_ADDR=address, MASTER_PORT=port)
            for rank, (host, address) in enumerate(zip(hosts, (own, hosts[0].address), strict=True))
        ]
        sum_and_finish(ranks)


@case(
    "A scheduler has `DMLC_PS_ROOT_URI=localhost`, and waits for nodes on other hosts",
    "The scheduler logs that it listens only on loopback.",
    once=True,
)
def test_scheduler_on_loopback_says_so(job):
    scheduler = job.launch("scheduler", DMLC_PS_ROOT_URI="localhost", PSLITE_START_TIMEOUT=1)
    assert_fails(scheduler.expect("start"), "TIMED_OUT", "listens only on loopback")


def ranks_of_hosts(van, hosts, **settings):
    with Job(van) as job:
        job.configure(1, len(hosts), **settings)
        nodes = [job.launch("scheduler")]
        workers = {}
        for count, host in enumerate(hosts, 1):
            workers[host] = job.launch("worker", DMLC_NODE_HOST=host)
            if count < len(hosts):
                workers[host].await_log(f"{count} of {len(hosts)} workers")
        job.gather([*nodes, *workers.values(), job.launch("server")])
        job.finish()
    return {host: worker.rank for host, worker in workers.items()}


@case(
    "The same hosts join in a different order than in an earlier run",
    "The hosts get the same ranks as before. If `BYTEPS_ORDERED_HOSTS` is set, the ranks follow "
    "its order.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_stable_ranks(job):
    hosts = ["127.0.0.5", "127.0.0.3"]
    usual = ranks_of_hosts(job.van, hosts)
    assert ranks_of_hosts(job.van, hosts[::-1]) == usual
    opposite = sorted(hosts, key=usual.get, reverse=True)
    ordered = ranks_of_hosts(job.van, hosts, BYTEPS_ORDERED_HOSTS=",".join(opposite))
    assert ordered == {host: 1 - rank for host, rank in usual.items()}


@case(
    "The values of settings contain capitals, spaces, quotes, units or a carriage return",
    "The node accepts those values. For an unknown `PSLITE_*` variable, the node logs a warning "
    "that suggests the most similar known name.",
    once=True,
)
def test_values_as_people_type_them(job):
    typed = {
        "DMLC_ROLE": " Worker\r",
        "DMLC_NUM_WORKER": '"1"',
        "PSLITE_VAN": f"'{job.van.upper()}'",
        "PSLITE_POOL_SIZE": "64MiB",
        "PSLITE_PEER_TIMEOUT": "60s",
        "PSLITE_ENCRYPT": "off",
        "DMLC_INTERFACE": "",
        "PSLITE_TREADS": "2",
    }
    worker = job.launch("worker", **typed)
    job.gather([job.launch("scheduler"), job.launch("server"), worker])
    worker.await_log("PSLITE_THREADS")
    job.exchange_and_finish()


@case(
    "A launch script was written for ps-lite or BytePS",
    "The script works. If it names a van that pslite lacks, pslite uses the most similar van. If "
    "it asks for RDMA on a host without RDMA, pslite warns and uses another van. "
    "[Settings](settings.md) lists the variables.",
    vans=("zmq",),
)
def test_launch_scripts_of_ps_lite(job):
    inherited = {
        "PSLITE_VAN": None,
        "PSLITE_RDMA_DEVICE": "absent0",
        "PS_HEARTBEAT_INTERVAL": 5,
        "PS_HEARTBEAT_TIMEOUT": 60,
        "PS_VERBOSE": 1,
    }
    for settings, van, notice in (
        ({"DMLC_PS_VAN_TYPE": "p3", "DMLC_GROUP_SIZE": 2}, "zmq", "p3"),
        ({"DMLC_ENABLE_RDMA": "ibverbs"}, "tcp", "rdma: "),
        ({"DMLC_ENABLE_UCX": 1, "BYTEPS_ENABLE_IPC": 1}, "shm", "DMLC_ENABLE_UCX"),
    ):
        job.configure(1, 2, **inherited)
        second = job.launch("worker", DMLC_WORKER_ID=1, **settings)
        others = [job.launch(role, **settings) for role in ("scheduler", "server", "worker")]
        job.gather([second, *others], van)
        assert second.rank == 1
        second.await_log(notice)
        job.exchange_and_finish()
        job.scheduler.await_exit()


@case(
    "A server's host has `net.ipv4.ip_nonlocal_bind=1`",
    "The job runs. The workers connect to an address that really belongs to the server's host.",
    vans=("tcp",),
)
def test_host_that_binds_any_address(job):
    first, second = Network(job, 2).hosts
    script = "echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind"
    subprocess.run([*second.prefix, "sh", "-c", script], check=True)
    for host in (first, second):
        host.map_name("head", first.address)
    job.configure(DMLC_PS_ROOT_URI="head")
    job.gather([first.launch("scheduler"), second.launch("server"), first.launch("worker")])
    assert job.workers[0].peer(job.servers[0])["host"] == second.address
    job.exchange_and_finish()


@case(
    "A server has `DMLC_PS_ROOT_URI=localhost`, and a worker is on another host",
    "The start fails, and the message says that the server listens only on loopback.",
    vans=("tcp",),
)
def test_server_on_loopback_is_named(job):
    first, second = Network(job, 2).hosts
    first.launch("scheduler", DMLC_PS_ROOT_URI="0.0.0.0")
    server = first.launch("server", DMLC_PS_ROOT_URI="localhost")
    for node in (second.launch("worker"), server):
        assert_fails(node.expect("start"), None, "server 0 listens only on loopback")
