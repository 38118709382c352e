"""What keeps strangers and other jobs out when nothing has been set."""

import os
import shutil
import stat

from faults.cases import WITH_SOCKETS, case
from faults.job import sum_and_finish
from faults.network import Namespace
from faults.process import assert_fails

FILE = ".pslite-token"


@case(
    "A user starts a job for the first time",
    "The nodes together create one `~/.pslite-token`, which only that user can read.",
    once=True,
)
def test_first_job(job):
    home = job.folder()
    job.start(2, 4, HOME=home)
    job.finish()
    assert [path.name for path in home.iterdir()] == [FILE]
    assert stat.S_IMODE((home / FILE).stat().st_mode) == 0o600
    token = (home / FILE).read_text().strip()
    assert len(token) == 64
    assert not any(token in node.log for node in job.launched)


@case(
    "A node has a different home folder than the scheduler, and no token is set",
    "The node fails with `REFUSED`, and its message names the file to copy. With a copy of that "
    "file, the node can join.",
    once=True,
)
def test_other_home(job):
    ours, theirs = job.folder(), job.folder()
    job.configure(HOME=ours)
    nodes = [job.launch("scheduler"), job.launch("server")]
    refused = job.launch("worker", HOME=theirs).expect("start")
    assert_fails(refused, "REFUSED", str(theirs / FILE), "copy", "PSLITE_TOKEN")
    nodes[0].await_log(f"copy {ours / FILE}")
    shutil.copy(ours / FILE, theirs / FILE)
    job.gather([*nodes, job.launch("worker", HOME=theirs)])
    job.exchange_and_finish()


@case(
    "Other users can read `~/.pslite-token`",
    "The start fails with `BAD_SETTING`, and the message says to use `chmod 600`.",
    once=True,
)
def test_token_that_is_no_secret(job):
    home = job.folder()
    (home / FILE).write_text("everybody knows this")
    (home / FILE).chmod(0o644)
    assert_fails(job.launch("worker", HOME=home).expect("start"), "BAD_SETTING", FILE, "chmod 600")


@case(
    "The home folder is read-only or missing",
    "The nodes keep the token in `/tmp`, or else in `/dev/shm`, so a job on one host runs. They do "
    "not use a token file that another user has put there.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_no_home(job):
    host, name = Namespace(job), f"{FILE}-{os.geteuid()}"
    for home, is_planted in (("/nonexistent", False), ("/proc", False), ("/proc", True)):
        folder = job.folder()
        for part in ("tmp", "shm"):
            (folder / part).mkdir()
        if is_planted:
            (folder / "tmp" / name).write_text("the other user knows this")
            (folder / "tmp" / name).chmod(0o600)
            os.chown(folder / "tmp" / name, 12345, 12345)
        # The build may lie under /tmp, so the program starts from its own folder.
        script = (
            'cd "${1%/*}" && mount --bind "$0/shm" /dev/shm && mount --bind "$0/tmp" /tmp && '
            'LD_LIBRARY_PATH=../../lib exec "./${1##*/}"'
        )
        job.configure(HOME=home, DMLC_PS_ROOT_URI="127.0.0.1")
        job.gather(job.launch_all(prefix=(*host.prefix, "sh", "-c", script, folder)))
        job.finish()
        job.scheduler.await_exit()
        assert ("belongs to another user" in job.scheduler.log) == is_planted
        assert (folder / "tmp" / name).exists()
        assert (folder / "shm" / name).exists() == is_planted


@case(
    "Two launches on one host derive the same port, as they do from `MASTER_PORT` 29500 and 38500",
    "The later scheduler moves to another port, and each node finds its own scheduler. Both jobs "
    "run.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_two_launches(job):
    host = Namespace(job)
    job.settings = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "PSLITE_VAN": job.van}
    for other_user in ({}, {"PSLITE_TOKEN": "another user's"}):
        first = [host.launch("joint", RANK=0, MASTER_PORT=29500)]
        first[0].await_log("1 of 2")
        second = [host.launch("joint", RANK=1, MASTER_PORT=38500, **other_user)]
        other_user["PSLITE_LOG_LEVEL"] = "info"
        second[0].await_log("another launch")
        second.append(host.launch("joint", RANK=0, MASTER_PORT=38500, **other_user))
        sum_and_finish(second)
        assert "pslite status 127.0.0.1:23513" in second[1].log
        assert "pslite status 127.0.0.1:22500" not in second[1].log
        assert not first[0].reported("start")
        sum_and_finish([*first, host.launch("joint", RANK=1, MASTER_PORT=29500)])
        first[0].await_exit()


@case(
    "A launch script without a job id is run again while the old job has a lost node",
    "The new nodes fail with `REFUSED`, even within the same Slurm allocation. Only a node with "
    "the job's `PSLITE_JOB_ID` can be a replacement.",
    once=True,
)
def test_script_is_run_again(job):
    for own in ({}, {"SLURM_JOB_ID": 7}):
        job.start(2, 2, PSLITE_JOB_ID=None, **own)
        victims = job.servers[1], job.workers[1]
        for victim in victims:
            victim.kill()
        for victim in victims:
            job.await_loss(victim)
            refused = job.launch(victim.role).expect("start")
            assert_fails(refused, "REFUSED", str(victim), "PSLITE_JOB_ID")
        job.scheduler.ask("leave")
        job.scheduler.await_exit()
    job.start(PSLITE_JOB_ID="named")
    victim = job.servers[0]
    victim.kill()
    job.await_loss(victim)
    for node in job.nodes(but=[job.replace(victim)]):
        node.await_log("has joined in place of the one that was lost")


@case(
    "The scheduler has no job id, and nodes with different values of `PSLITE_JOB_ID` try to join",
    "The id of the first node becomes the job's id. Nodes with another id fail with `REFUSED`.",
    once=True,
)
def test_nodes_disagree_on_the_id(job):
    nodes = [job.launch("scheduler", PSLITE_JOB_ID=None), job.launch("server")]
    nodes[1].await_log("0 of 1 workers")
    assert_fails(job.launch("worker", PSLITE_JOB_ID="monday").expect("start"), "REFUSED", "monday")
    job.gather([*nodes, job.launch("worker")])
    job.finish()


@case(
    "Neither the scheduler nor the first node has a job id",
    "A node that has a `PSLITE_JOB_ID` fails with `REFUSED`. Nodes that have only a launcher's id "
    "may join, but they must all have the same one.",
    once=True,
)
def test_nodes_with_and_without_ids(job):
    job.configure(1, 2, PSLITE_JOB_ID=None)
    nodes = [job.launch("scheduler"), job.launch("server")]
    nodes[1].await_log("0 of 2 workers")
    assert_fails(job.launch("worker", PSLITE_JOB_ID="monday").expect("start"), "REFUSED", "monday")
    nodes.append(job.launch("worker", SLURM_JOB_ID=7))
    nodes[2].await_log("1 of 2 workers")
    assert_fails(job.launch("worker", SLURM_JOB_ID=8).expect("start"), "REFUSED", '"8"')
    job.gather([*nodes, job.launch("worker", SLURM_JOB_ID=7)])
    job.finish()


@case(
    "Two MPICH launches span several hosts, and have their schedulers on the same host",
    "Each node recognises the scheduler of its own launch by the address of its `mpiexec`. Both "
    "jobs run.",
    vans=WITH_SOCKETS,
    once=True,
)
def test_two_launches_of_mpich(job):
    host, proxy = Namespace(job), job.folder() / "hydra_pmi_proxy"
    proxy.symlink_to("/bin/sh")
    job.settings = {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 1, "PSLITE_VAN": job.van}

    def launch(rank, mpiexec):
        words = (proxy, "-c", 'shift 2; "$@"; exit', "proxy", "--control-port", mpiexec)
        prefix = (*host.prefix, *words)
        return job.launch("joint", prefix, PMI_RANK=rank, DMLC_PS_ROOT_URI="127.0.0.1")

    first = launch(0, "login:40001")
    first.await_log("1 of 2")
    early = launch(1, "login:40002")
    early.await_log("another launch")
    sum_and_finish([early, launch(0, "login:40002")])
    assert not first.reported("start")
    sum_and_finish([first, launch(1, "login:40001")])


@case(
    "A launch script without a job id is run again while the old job still waits for a node to "
    "join",
    "When the new scheduler starts, the old job fails with `REFUSED`, and the new job takes the "
    "port. An old job continues to wait if it has a `PSLITE_JOB_ID`, or a different id from its "
    "launcher.",
    once=True,
)
def test_script_is_run_again_before_the_start(job):
    job.configure(PSLITE_JOB_ID=None)
    old = [job.launch("scheduler"), job.launch("server")]
    old[1].await_log("0 of 1 workers")
    scheduler = job.launch("scheduler", SLURM_JOB_ID=7)
    for node in old:
        assert_fails(node.expect("start"), "REFUSED", "second scheduler", "PSLITE_JOB_ID")
    server = job.launch("server")
    server.await_log("0 of 1 workers")
    for other in (
        job.launch("scheduler", SLURM_JOB_ID=8),
        job.launch("scheduler", PSLITE_JOB_ID=7),
    ):
        assert_fails(other.expect("start"), "SYSTEM", "in use")
    job.gather([scheduler, server, job.launch("worker")])
    job.finish()
