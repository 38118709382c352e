"""Addresses, ranks, and settings as launch scripts give them."""

from faults.cases import OVER_IP, WITH_SOCKETS, case
from faults.job import Job
from faults.network import Namespace, Network
from faults.sockets import listeners


@case("The scheduler is given by host name or IPv6 address", "The job runs.", vans=WITH_SOCKETS)
def test_names_and_ipv6(job):
    for host in ("localhost", "::1", "[::1]"):
        job.start(DMLC_PS_ROOT_URI=host)
        assert host == "localhost" or job.workers[0].peer(job.servers[0])["host"] == "::1"
        job.exchange_and_finish()
        job.scheduler.await_exit()


@case(
    "A server listens on one address and advertises another",
    "Workers connect to `DMLC_NODE_HOST`, and it listens on `PSLITE_LISTEN_HOST`.",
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
    "A host has several interfaces",
    "A node uses the one that routes to the scheduler, unless `DMLC_INTERFACE` names another.",
    vans=OVER_IP,
)
def test_choice_of_interface(job):
    first, second = Network(job, 2).hosts
    second.ip("link add name aside0 index 2000 type veth peer name aside1")
    second.ip("address add 10.66.0.1/24 dev aside0")
    second.ip("link set aside0 up")
    second.ip("link set aside1 up")
    second.ip("route add default dev aside0")
    job.configure(2, 1)
    routed, chosen = second.launch("server"), second.launch("server", DMLC_INTERFACE="aside0")
    job.gather([first.launch("scheduler"), routed, chosen, second.launch("worker")])
    assert job.workers[0].peer(routed)["host"] == second.address
    assert job.workers[0].peer(chosen)["host"] == "10.66.0.1"
    job.exchange_and_finish()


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
    "The same hosts join in another order",
    "They get the same ranks: in the order of `BYTEPS_ORDERED_HOSTS`, if that is set.",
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
    "Values have capitals, spaces, quotes, units or a carriage return",
    "They work. An unknown `PSLITE_*` name gets a warning with the nearest known one.",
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
    "It works. A van that pslite lacks maps to the nearest, and a request for RDMA falls back "
    "with a warning. [Settings](settings.md) lists the variables.",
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
