"""Hosts as network namespaces on one switch. None of them has a way out of it."""

import ctypes
import functools
import itertools
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

_numbers = itertools.count()
_CLONE_NEWNET = 0x40000000
_ETH_P_ALL = 3


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Namespace:
    def __init__(self, job):
        self.name = f"pslite-test-{os.getpid()}-{next(_numbers)}"
        self.prefix = ("ip", "netns", "exec", self.name)
        self._job = job
        try:
            _ip("netns", "add", self.name)
        except (OSError, subprocess.CalledProcessError) as error:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"`ip netns add` needs iproute2 and root: {getattr(error, 'stderr', error)}")
        job.cleanup.callback(_ip, "netns", "delete", self.name)
        self.ip("link set lo up")
        self.hand_out_ports()

    def ip(self, arguments):
        _ip("-n", self.name, *arguments.split())

    def hand_out_ports(self, first=10000, last=20000):
        """Sets those from which the kernel chooses, for connections and listeners on any port.

        The job holds its own ports only outside the namespace, so the default lies below them.
        """
        script = f"echo {first} {last} >/proc/sys/net/ipv4/ip_local_port_range"
        subprocess.run([*self.prefix, "sh", "-c", script], check=True)

    def launch(self, role, **settings):
        return self._job.launch(role, self.prefix, **settings)

    def call(self, function, *arguments):
        """A socket or a thread belongs to the namespace of the thread that makes it."""

        def enter_and_call():
            with open(f"/run/netns/{self.name}", "rb") as handle:
                if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET) != 0:
                    raise OSError(ctypes.get_errno(), "setns failed")
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()

    def open_socket(self, *arguments):
        return self._job.cleanup.enter_context(self.call(socket.socket, *arguments))


class Host(Namespace):
    def __init__(self, job, switch, number):
        super().__init__(job)
        self.address = f"10.77.0.{number}"
        self._switch = switch
        self._port = f"port{number}"
        switch.ip(f"link add name {self._port} type veth peer name eth0 netns {self.name}")
        switch.ip(f"link set {self._port} master switch up")
        self.ip(f"address add {self.address}/24 dev eth0")
        self.ip("link set eth0 up")

    def unplug(self):
        """Its packets vanish, and its own interface stays up."""
        self._switch.ip(f"link set {self._port} nomaster")

    def plug(self):
        self._switch.ip(f"link set {self._port} master switch")

    def cut_from(self, other):
        for here, there in ((self, other), (other, self)):
            here.ip(f"neighbour replace {there.address} lladdr 02:00:00:00:00:99 dev eth0")

    def exceed_mtu(self):
        """The switch stays at 1500 bytes. A segment must not cross it as part of a larger one."""
        self.ip("link set eth0 mtu 9000 gso_max_segs 1")

    def readdress(self, address, interface="eth0"):
        """Leaves the host that one IPv6 address, on an interface of that name."""
        self.ip("link set eth0 down")
        self.ip("address flush dev eth0")
        self.ip(f"link set eth0 name {interface} addrgenmode none")
        self.ip(f"address add {address}/64 dev {interface} nodad")
        self.ip(f"link set {interface} up")
        self.address = address

    def add_other_network(self, address):
        """One that leads nowhere, and has the default route."""
        self.ip("link add name aside0 index 2000 type veth peer name aside1")
        self.ip(f"address add {address}/24 dev aside0")
        self.ip("link set aside0 up")
        self.ip("link set aside1 up")
        self.ip("route add default dev aside0")

    def map_name(self, name, address):
        """Gives the programs that start here from now on an /etc/hosts of their own."""
        hosts = self._job.folder() / "hosts"
        hosts.write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        self.prefix += ("sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts)

    def throttle(self, rate, interface="eth0"):
        shaping = f"qdisc add dev {interface} root tbf rate {rate} burst 64kb latency 100ms"
        subprocess.run(["tc", "-n", self.name, *shaping.split()], check=True)


class Network:
    """Makes its first host the scheduler's."""

    def __init__(self, job, host_count):
        self._job = job
        self.switch = Namespace(job)
        self.switch.ip("link add name switch type bridge")
        self.switch.ip("link set switch up")
        self.hosts = [Host(job, self.switch, number + 1) for number in range(host_count)]
        job.settings["DMLC_PS_ROOT_URI"] = self.hosts[0].address

    def start(self, servers, workers, van=None, **settings):
        """Starts the job, with the server and the worker of each rank on the hosts given."""
        self._job.configure(len(servers), len(workers), **settings)
        nodes = [self.hosts[0].launch("scheduler")]
        for role, hosts in (("server", servers), ("worker", workers)):
            nodes += [host.launch(role, PSLITE_RANK=rank) for rank, host in enumerate(hosts)]
        self._job.gather(nodes, van)

    def block_port(self, port):
        """Drops all that goes to or from that TCP port. Returns a function that lifts the block."""

        def change(verb):
            for host, end in itertools.product(self.hosts, ("sport", "dport")):
                host.ip(f"rule {verb} ipproto tcp {end} {port} prohibit")

        change("add")
        return functools.partial(change, "delete")

    def record(self):
        """Records what crosses the switch. Returns a function that stops, and gives the bytes."""
        tap = self.switch.open_socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
        tap.settimeout(0.1)
        packets = []
        stopping = threading.Event()

        def listen():
            while True:
                try:
                    packets.append(tap.recv(1 << 17))
                except TimeoutError:
                    if stopping.is_set():
                        return

        thread = threading.Thread(target=listen)
        thread.start()

        @functools.cache
        def stop():
            stopping.set()
            thread.join()
            return b"".join(packets)

        self._job.cleanup.callback(stop)
        return stop
