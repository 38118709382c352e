"""Jobs on two Soft-RoCE devices. These tests add the devices to the machine, so run-rdma names this
file only inside the VM, while nothing else runs."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from faults.job import MIB, Job
from faults.process import wait_until

assert os.environ.get("PSLITE_TEST_IN_VM"), "only for the VM of tests/vm/softroce-vm"

ADD_DEVICES = """
for n in 0 1; do
  ip link add rail$n mtu 9000 up type dummy
  ip address add 198.19.$n.1/24 dev rail$n
  rdma link add rxe_rail$n type rxe netdev rail$n
done
"""
REMOVE_DEVICES = "for n in 0 1; do rdma link delete rxe_rail$n; ip link delete rail$n; done"
BOTH = {"DMLC_INTERFACE": "rail0,rail1"}
UNDER_8_MIB = (
    *("prlimit", f"--memlock={8 * MIB}:{8 * MIB}"),
    *("setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"),
)


@pytest.fixture(scope="module", autouse=True)
def devices() -> Iterator[None]:
    subprocess.run(["sh", "-ec", ADD_DEVICES], check=True)
    yield
    subprocess.run(["sh", "-ec", REMOVE_DEVICES], check=True)


def count_packets(rail: int) -> int:
    path = Path(f"/sys/class/infiniband/rxe_rail{rail}/ports/1/hw_counters/sent_pkts")
    return int(path.read_text())


def await_values(*rails: int) -> None:
    """Far more packets than the questions of a link could make in that time."""
    goals = {rail: count_packets(rail) + 2000 for rail in rails}
    wait_until(
        lambda: all(count_packets(rail) > goal for rail, goal in goals.items()),
        f"the rails {rails} carry values",
    )


@pytest.mark.skipif(not os.environ.get("PSLITE_TEST_RAILS_FULL"), reason="only with --full")
def test_each_worker_reaches_a_server_on_its_own_rail() -> None:
    with Job("rdma") as job:
        job.configure(workers=2)
        workers = [job.launch("worker", PSLITE_RDMA_DEVICE=f"rxe_rail{rail}") for rail in (0, 1)]
        job.gather([job.launch("scheduler"), job.launch("server"), *workers])
        job.start_traffic(largest=10 * MIB, pause_ms=0)
        await_values(0, 1)
        job.assert_undisturbed()
        job.finish()


@pytest.mark.skipif(not os.environ.get("PSLITE_TEST_RAILS_FULL"), reason="only with --full")
@pytest.mark.parametrize("van", ["joined-rdma", "plain-rdma"])
def test_the_joined_van_meets_the_contract(build: Path, van: str) -> None:
    settings = os.environ | BOTH | {"PSLITE_WINDOW": "64K"}
    subprocess.run([build / "tests/bin/test_van", van], env=settings, check=True)


def test_two_rails_share_8_mib_and_survive_the_loss_of_one() -> None:
    """This comes last. Once Soft-RoCE has tried to disconnect over a port that is down, that device
    makes no more connections, even after the port is up again."""
    with Job("rdma") as job:
        server, worker = (job.launch(role, UNDER_8_MIB, **BOTH) for role in ("server", "worker"))
        job.gather([job.launch("scheduler"), server, worker])
        job.start_traffic(largest=10 * MIB, pause_ms=0)
        await_values(0, 1)
        subprocess.run(["ip", "link", "set", "rail0", "down"], check=True)
        for node in (server, worker):
            node.await_log("the rail rail0 is down")
        await_values(1)
        job.assert_undisturbed()
        job.finish()
        assert worker.log.count("is down") == server.log.count("is down") == 1
        assert "goes on with" not in server.log + worker.log
