"""Which of several Soft-RoCE devices a node chooses. These tests add devices to the machine, so
run-rdma names this file only inside the VM, while nothing else runs."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

assert os.environ.get("PSLITE_TEST_IN_VM"), "only for the VM of tests/vm/softroce-vm"

# A veth interface reports 10 Gb/s, and the VM's own dummy interface is slower.
ADD_DEVICES = """
ip link add fast0 type veth peer name fast1
ip link add unplugged type dummy
for n in 0 1; do
  ip address add 198.18.$n.1/24 dev fast$n
  ip link set fast$n up
done
for name in fast0 fast1 unplugged; do rdma link add rxe_$name type rxe netdev $name; done
"""
REMOVE_DEVICES = """
for name in fast0 fast1 unplugged; do rdma link delete rxe_$name; done
ip link delete fast0
ip link delete unplugged
"""


def pci_device(bus: int, kind: str, inside: str = "") -> str:
    return (
        f'<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0"'
        f' pci_type="{kind} [0001:{kind}] [0000:0000] 00">{inside}</object>'
    )


def root_port(bus: int, devices: str) -> str:
    buses = f"0000:[{bus:02x}-{bus + 1:02x}]"
    return (
        f'<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="{buses}"'
        f' pci_busid="0000:00:{bus:02x}.0" pci_type="0604 [0001:0001] [0000:0000] 00">'
        f"{devices}</object>"
    )


def adapter(bus: int, name: str) -> str:
    return pci_device(bus, "0207", f'<object type="OSDev" name="{name}" osdev_type="3"/>')


def write_topology(path: Path) -> None:
    """The mock driver's GPU 0 shares a bridge with fast1. Its GPU 1 shares none with an adapter."""
    sets = 'cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"'
    path.write_text(
        '<?xml version="1.0" encoding="UTF-8"?>\n<topology version="2.0">'
        f'<object type="Machine" os_index="0" {sets} allowed_cpuset="0x1" allowed_nodeset="0x1">'
        f'<object type="NUMANode" os_index="0" {sets}/><object type="PU" os_index="0" {sets}/>'
        '<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-1f]">'
        + root_port(0x01, adapter(0x01, "rxe_fast0"))
        + root_port(0x0B, pci_device(0x0B, "0302") + adapter(0x0C, "rxe_fast1"))
        + root_port(0x1B, pci_device(0x1B, "0302"))
        + "</object></object></topology>\n"
    )


@pytest.fixture(scope="module", autouse=True)
def devices() -> Iterator[None]:
    subprocess.run(["sh", "-ec", ADD_DEVICES], check=True)
    yield
    subprocess.run(["sh", "-ec", REMOVE_DEVICES], check=True)


def examine(build: Path, **settings: str) -> Any:
    command = [str(build / "bin/pslite"), "doctor", "--json"]
    environment = os.environ | {"PSLITE_VAN": "rdma"} | settings
    return json.loads(subprocess.check_output(command, env=environment))


def test_the_doctor_gives_each_gpu_its_rail_and_each_other_port_a_reason(
    build: Path, tmp_path: Path
) -> None:
    write_topology(tmp_path / "host.xml")
    report = examine(
        build,
        HWLOC_XMLFILE=str(tmp_path / "host.xml"),
        LD_LIBRARY_PATH=str(build / "tests/gpu-mock"),
    )
    rails = {rail["device"]: rail for rail in report["rails"] if rail["van"] == "rdma"}
    near = rails["rxe_fast1"]
    assert (near["interface"], near["mbps"], near["numa_node"]) == ("fast1", 10000, 0)
    assert (near["switch_gpus"], near["worker_gpus"]) == ("0", "0, 1")
    assert not rails["rxe_fast0"]["workers"]
    assert rails["rxe_unplugged"]["reason"] == "the port is down"
    assert not rails["rxe0"]["servers"]
    assert rails["rxe0"]["reason"].startswith("it is slower than fast")
    findings = "".join(finding["message"] for finding in report["findings"])
    assert "GPU 1 shares no PCIe switch with rxe_fast1" in findings
    assert "GPU 0 shares no" not in findings


def test_a_named_device_is_the_only_rail(build: Path) -> None:
    report = examine(build, PSLITE_RDMA_DEVICE="rxe0")
    for rail in report["rails"]:
        assert rail["servers"] == rail["workers"] == (rail["device"] == "rxe0")
        assert rail["workers"] or "PSLITE_RDMA_DEVICE" in rail["reason"]
    assert {"rxe0", "rxe_fast0"} <= {rail["device"] for rail in report["rails"]}


def test_workers_spread_over_the_fast_devices_though_each_has_a_subnet(build: Path) -> None:
    command = [str(build / "bin/pslite"), "run", "-s", "1", "-w", "2", "--"]
    command += [str(build / "bin/pslite-throughput"), "--mode", "pushpull", "--size", "65536"]
    command += ["--inflight", "4", "--seconds", "0.2", "--json"]
    environment = os.environ | {"PSLITE_VAN": "rdma", "PSLITE_LOG_LEVEL": "info"}
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert re.search(r'"verified": ?true', job.stdout), job.stdout
    used = re.findall(r"(server|worker)[ 0-9]*: RDMA uses (\w+)", job.stderr)
    expected = [(role, f"rxe_fast{n}") for role in ("server", "worker") for n in (0, 1)]
    assert sorted(used) == expected, job.stderr


def test_a_worker_that_has_only_the_slow_advertised_network_keeps_rdma(build: Path) -> None:
    shared = {
        "DMLC_PS_ROOT_URI": "192.0.2.1",
        "DMLC_PS_ROOT_PORT": "9091",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "1",
        "PSLITE_VAN": "rdma",
        "PSLITE_LOG_LEVEL": "info",
    }

    def start(command: list[str], **settings: str) -> subprocess.Popen[str]:
        environment = os.environ | shared | settings
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    program = [str(build / "bin/pslite-throughput"), "--size", "65536", "--seconds", "0.2"]
    nodes = [
        start([str(build / "bin/pslite-scheduler")], DMLC_ROLE="scheduler"),
        start(program, DMLC_ROLE="server"),
        start(program, DMLC_ROLE="worker", PSLITE_RDMA_DEVICE="rxe0"),
    ]
    logs = [node.communicate()[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0, 0], logs
    used = re.findall(r"RDMA uses (\w+)", logs[1])
    assert sorted(used) == ["rxe0", "rxe_fast0", "rxe_fast1"], logs
