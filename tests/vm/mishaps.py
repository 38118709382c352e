"""What happens when the VM's RDMA port loses its address, goes down, or is removed. These change
the machine, so run-rdma names this file only inside the VM, and runs it last."""

import json
import os
import subprocess

import pytest
from faults.job import MIB, SHORT_TIMEOUT, Job
from faults.process import NEVER_ANSWER, assert_fails

assert os.environ.get("PSLITE_TEST_IN_VM"), "only for the VM of tests/vm/softroce-vm"


def change(command):
    subprocess.run(command.split(), check=True)


@pytest.fixture
def doctor(build):
    def run(vans):
        command = [build / "bin/pslite", "doctor", "--json"]
        result = subprocess.run(command, env=os.environ | {"PSLITE_VAN": vans}, capture_output=True)
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["job"]["runs"] else 1), result.stderr
        return report

    return run


def test_a_port_without_an_address_is_passed_over_with_the_reason(doctor):
    change("ip address delete 192.0.2.1/24 dev rdma0")
    try:
        report = doctor("rdma,tcp")
    finally:
        change("ip address add 192.0.2.1/24 dev rdma0")
    (port,) = report["rdma_ports"]
    assert (port["state"], port["interface"], port["addresses"]) == ("ACTIVE", "rdma0", None)
    assert report["job"]["van_between_hosts"] == "tcp"
    (rail,) = (rail for rail in report["rails"] if rail["van"] == "rdma")
    assert rail["reason"] == "it has no IP address"
    (finding,) = report["findings"]
    assert "rxe0 port 1: it is active, but has no IP address" in finding["message"]


def test_a_port_that_is_down_stops_the_start_and_says_so(doctor):
    change("ip link set rdma0 down")
    try:
        report = doctor("rdma")
        with Job("rdma") as job:
            for node in job.launch_all():
                assert_fails(node.expect("start"), None, "rxe0 port 1: the port is down")
    finally:
        change("ip link set rdma0 up")
    (port,) = report["rdma_ports"]
    assert (port["device"], port["state"], port["link"]) == ("rxe0", "DOWN", "RoCE")
    assert "rxe0 port 1: the port is down" in report["job"]["error"]


def test_a_worker_moves_to_a_port_that_comes_up_late():
    with Job("rdma") as job:
        job.start(PSLITE_VAN="rdma,tcp", PSLITE_REJOIN_TIMEOUT=600)
        server = job.servers[0]
        job.workers[0].kill()
        job.await_loss(job.workers[0])
        change("ip link set rdma0 down")
        try:
            worker = job.replace(job.workers[0])
            job.assert_van("tcp")
            job.start_traffic()
        finally:
            change("ip link set rdma0 up")
        worker.await_log("has returned from tcp to rdma")
        job.assert_van("rdma")
        worker.await_traffic(server)
        progress = worker.progress(server)
        assert (progress["lost"], progress["broken"]) == (0, 0)
        job.finish()


def test_removing_the_device_fails_requests_and_hangs_nothing():
    with Job("rdma") as job:
        job.start(**SHORT_TIMEOUT)
        job.start_traffic()
        server, worker = job.servers[0], job.workers[0]
        worker.send(server, size=MIB, command=NEVER_ANSWER)
        server.await_handled(1)
        # The kernel may hold this until every process has closed the device.
        removal = subprocess.Popen(["rdma", "link", "delete", "rxe0"])
        assert_fails(worker.ask("wait"), None, "server 0 at ")
        worker.hear("lost", server)
        assert_fails(worker.push(server), "PEER_LOST", "rxe0")
        for node in job.nodes():
            node.tell("finish")
        assert_fails(worker.expect("finish"), "PEER_LOST")
    assert removal.wait() == 0
