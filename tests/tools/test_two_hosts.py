"""pslite doctor --listen and --connect, between two network namespaces."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from commands import bare_environment
from faults.network import Network
from faults.process import PATIENCE, wait_until
from faults.relay import Relay

DATA_PORT = 9000
ROW = r"^(\w+) +\d+ +[\d.]+ us +[\d.]+ Gbps +[\d.]+ us +[\d.]+ Gbps$"


@pytest.fixture
def network(job):
    return Network(job, 2)


@pytest.fixture
def launch(job, network, build):
    def start(rank, *options, **settings):
        role = "--connect" if rank else "--listen"
        command = [build / "bin/pslite", "doctor", role, network.hosts[0].address, *options]
        environment = {"HOME": job.folder()} | settings
        process = subprocess.Popen(
            [*network.hosts[rank].prefix, *command],
            env=bare_environment() | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        job.cleanup.enter_context(process)
        job.cleanup.callback(process.kill)
        return process

    return start


def read_code(listener):
    assert "run: pslite doctor --connect 10.77.0.1" in listener.stderr.readline()
    return listener.stderr.readline().split()[-1]


def finish(processes, status, code=""):
    """Returns the report, which both hosts must have printed."""
    second, first = (each.communicate(code, timeout=4 * PATIENCE)[0] for each in processes[::-1])
    assert [each.returncode for each in processes] == [status] * 2, first + second
    assert first == second
    return first


def section(report, van, worker):
    return report.split(f"== {van}: the worker on {worker},")[1].split("\n\n")[0]


@pytest.mark.parametrize("mock", ["gpu-mock", pytest.param("hip-mock", marks=pytest.mark.full)])
def test_every_van_size_and_kind_of_memory_is_checked_in_both_directions(launch, build, mock):
    listener = launch(0, LD_LIBRARY_PATH=build / "tests" / mock)
    code = read_code(listener)
    stranger = launch(1)
    assert "did not meet" in stranger.communicate("0" * 20, timeout=PATIENCE)[0]
    assert stranger.returncode == 1

    report = finish([listener, launch(1, PSLITE_WINDOW="1M", FI_PROVIDER="tcp")], 0, code.upper())
    assert report.endswith("PASSED: every byte arrived unchanged\n")
    assert code not in report
    assert code.replace("-", "") not in report
    assert report.count("\nlimits ") == 2
    assert "PSLITE_WINDOW=1MiB" in report.split("== host B ==")[1]
    assert "FI_PROVIDER=tcp" in report.split("== host B ==")[1]
    vans = re.findall(r"^== (\w+): the worker on A", report, re.MULTILINE)
    assert {"tcp", "zmq"} <= set(vans)
    for van in vans:
        for worker, kinds in ("A", "heap pslite_alloc GPU"), ("B", "heap pslite_alloc"):
            rows = re.findall(ROW, section(report, van, worker), re.MULTILINE)
            assert rows == [kind for kind in kinds.split() for _ in range(5)]


def test_no_control_character_from_the_other_host_is_printed(launch, build):
    if b"libtsan" in (build / "bin/pslite").read_bytes():
        pytest.skip("ThreadSanitizer cannot load beside LD_AUDIT")
    token = {"PSLITE_TOKEN": "a long enough secret"}
    # The dynamic linker quotes this name, so it becomes a line of the step's output.
    odd = launch(1, LD_AUDIT="\nto try      \x1b[2J\n", **token)
    report = finish([launch(0, **token), odd], 1)
    assert "== ?[2J: not tried" in report
    assert "\x1b" not in report


class CorruptingRelay(Relay):
    """Flips one bit in each direction, inside the first large value."""

    def __init__(self, *arguments):
        self.spoilt = set()
        super().__init__(*arguments)

    def alter(self, data, is_from_caller):
        if is_from_caller in self.spoilt or len(data) < 30000:
            return data
        self.spoilt.add(is_from_caller)
        return data[:20000] + bytes([data[20000] ^ 4]) + data[20001:]


def test_one_wrong_bit_fails_the_check(job, network, launch, tmp_path):
    host, advertised = network.hosts[0], "10.77.0.101"
    host.ip(f"address add {advertised}/24 dev eth0")
    host.call(CorruptingRelay, job, (advertised, DATA_PORT), (host.address, DATA_PORT))
    (tmp_path / "token").write_text("a long enough secret")
    token = {"PSLITE_TOKEN_FILE": tmp_path / "token"}
    behind = {"DMLC_NODE_HOST": advertised, "PSLITE_LISTEN_HOST": host.address}
    listener = launch(0, PSLITE_PORT=DATA_PORT, **behind, **token)
    report = finish([listener, launch(1, **token)], 1)
    assert re.search(r"^FAILED:.* tcp", report, re.MULTILINE)
    for operation in ("push", "pull"):
        assert re.search(f"the {operation} failed: .*WRONG BYTES: 1 of ", report)
    assert "FAILED" not in section(report, "zmq", "B")


def test_a_listed_rail_that_does_not_work_fails_the_check_by_name(network, launch):
    first, second = network.hosts
    names = ["rail0", "rail1", "rail2"], ["other0", "rail1", "rail2"]
    for number, pair in enumerate(zip(*names, strict=True)):
        first.ip(f"link add name {pair[0]} type veth peer name {pair[1]} netns {second.name}")
        for end, host in enumerate(network.hosts):
            host.ip(f"address add 10.78.{number}.{end + 1}/24 dev {pair[end]}")
            host.ip(f"link set {pair[end]} up")
    drop_all = "qdisc replace dev rail1 root pfifo limit 0"
    subprocess.run(["tc", "-n", second.name, *drop_all.split()], check=True)
    second.ip("link set rail2 down")

    def start(rank):
        # These addresses are on a network that works, and must not stand in for a rail's.
        address = f"10.78.0.{rank + 1}"
        settings = {"DMLC_NODE_HOST": address, "PSLITE_TOKEN": "a long enough secret"}
        return launch(rank, "--timeout=5", DMLC_INTERFACE=",".join(names[rank]), **settings)

    report = finish([start(0), start(1)], 1)
    assert report.endswith("\nFAILED: tcp tcp/rail1 tcp/rail2\n"), report
    for step in ("tcp/rail0", "tcp/other0"):
        assert all(re.search(ROW, section(report, step, host), re.MULTILINE) for host in "AB")
    assert "\nhost B: the rail rail2 is down" in report
    assert "pslite joint" not in report


def freeze_step(process):
    """Stops a child of the doctor once it runs a step. Returns its id, or None."""
    for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            if b"--child-step" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(int(child), signal.SIGSTOP)
                return int(child)
    return None


def test_a_step_that_hangs_is_killed_and_the_loss_of_a_host_ends_the_check(launch):
    token = {"PSLITE_TOKEN": "a long enough secret"}
    listener, other = (launch(rank, "--timeout=5", **token) for rank in range(2))
    wait_until(lambda: freeze_step(other), "a step runs")
    assert any("did nothing for 10 s, and was killed" in line for line in listener.stdout)
    assert listener.wait(PATIENCE) == other.wait(PATIENCE) == 1

    listener, other = (launch(rank, "--timeout=5", **token) for rank in range(2))
    wait_until(lambda: freeze_step(other), "a step runs")
    frozen = freeze_step(other)
    other.kill()
    os.kill(frozen, signal.SIGKILL)
    assert "FAILED: the check was cut short" in listener.communicate(timeout=PATIENCE)[0]
    assert listener.returncode == 1


@pytest.mark.parametrize(
    "options",
    ["--port 5", "--listen a --connect b", "--listen a --json", "--connect a --port 65535"],
)
def test_nonsense_is_a_usage_error(pslite, options):
    result = pslite("doctor", *options.split())
    assert (result.returncode, result.stdout) == (2, "")
