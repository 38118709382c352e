"""A real Slurm cluster of two hosts, in network namespaces that have no way out."""

import os
import shutil
import signal
import subprocess

import pytest
from faults.network import Network
from faults.process import wait_until

from deployment.test_launchers import assert_summed

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1(10.77.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
NodeName=node[1-2] NodeAddr=10.77.0.[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
HOSTS = "127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n"


def stop(daemon):
    os.killpg(daemon.pid, signal.SIGKILL)
    daemon.wait()


@pytest.fixture
def slurm(job, run, need, tmp_path):
    """Runs a command on the first host."""
    need(all(map(shutil.which, ("slurmctld", "slurmd", "srun"))), "Slurm")
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # none is used, or looked for
    (tmp_path / "hosts").write_text(HOSTS)
    settings = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": os.environ["PATH"]}
    # `ip netns exec` has made the mounts private.
    script = 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
    first, second = (
        (*host.prefix, "unshare", "--uts", "sh", "-c", script, tmp_path / "hosts", f"node{number}")
        for number, host in enumerate(Network(job, 2).hosts, 1)
    )
    for host, name in ((first, "slurmctld"), (first, "slurmd"), (second, "slurmd")):
        daemon = subprocess.Popen([*host, name, "-D"], env=settings, start_new_session=True)
        job.cleanup.callback(stop, daemon)

    def run_there(*command, **more):
        return run(*first, *command, **settings, **more)

    wait_until(
        lambda: run_there("sinfo", "--noheader", "--format=%D %t").stdout.strip() == "2 idle",
        "both hosts are up",
    )
    return run_there


@pytest.mark.full
def test_srun(build, slurm):
    first = build / "bin/first"
    assert_summed(slurm("srun", "-N2", "-n5", "-m", "cyclic", first, DMLC_NUM_SERVER=2), 3)
    assert_summed(slurm("srun", "-N2", "-n4", "--mpi=pmi2", first), 4)
    assert_summed(slurm("srun", "-w", "node2", "-n2", first), 2)
