"""The hook takes its job from the process group. The ranks' side is in ranks.py."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import ROOT, run

from psbench.processes import free_port


def assert_averaged(outputs, average=2.0):
    assert all(output.startswith(f"average {average}\n") for output in outputs), outputs


def without_launcher(job, method, **environment):
    for rank in job:
        rank["method"] = method
        rank["environment"] |= dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])
        rank["environment"] |= environment
    return job


@pytest.mark.parametrize("scheme", ["tcp", "file"])
@pytest.mark.parametrize(
    "inherited", [{}, {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.9", "MASTER_PORT": 1}]
)
def test_the_environment_has_no_say(ranks, tmp_path, scheme, inherited):
    method = f"tcp://127.0.0.1:{free_port()}" if scheme == "tcp" else f"file://{tmp_path}/store"
    outputs = ranks.run(without_launcher(ranks.job("average"), method, **inherited))
    assert outputs == ["average 2.0\naddress 127.0.0.1\nservers 2\n"] * 2


@pytest.mark.full
def test_ranks_that_pytorch_spawns_meet(installed, tmp_path):
    method = f"file://{tmp_path}/store"
    code = f"import ranks, torch; torch.multiprocessing.spawn(ranks.spawned, [{method!r}], 2)"
    settings = {"PYTHONPATH": ROOT / "tests/python", "GLOO_SOCKET_IFNAME": "lo", "RANK": 0}
    assert run(installed / "python", "-c", code, **settings).count("average 2.0") == 2


def test_each_process_group_has_a_job_of_its_own(ranks):
    assert ranks.run(ranks.job("subgroups", 4)) == [""] * 4


def test_a_program_may_make_its_process_group_again(ranks, tmp_path):
    assert ranks.run(ranks.job("new_worlds", folder=str(tmp_path))) == ["", ""]


# ---- The user's settings ----


def test_only_the_first_ranks_have_servers(ranks):
    outputs = ranks.run(ranks.job("average", 3, environment={"DMLC_NUM_SERVER": 1}))
    assert_averaged(outputs, 3.0)
    assert all("servers 1" in output for output in outputs)


@pytest.mark.parametrize("role", ["worker", "joint"])
def test_servers_may_run_outside_the_group(ranks, installed, role):
    port, servers = free_port(), 1 if role == "worker" else 3
    settings = {"DMLC_NUM_SERVER": servers, "DMLC_PS_ROOT_URI": "127.0.0.1"}
    settings |= {"DMLC_PS_ROOT_PORT": port}
    outside = {**settings, "DMLC_NUM_WORKER": 2, "PSLITE_START_TIMEOUT": 60}
    with ThreadPoolExecutor() as threads:
        others = [threads.submit(run, installed / "pslite", "serve", **outside)]
        if role == "worker":
            others.append(threads.submit(run, installed / "pslite-scheduler", **outside))
        outputs = ranks.run(ranks.job("average", environment={**settings, "DMLC_ROLE": role}))
        assert_averaged(outputs)
        for other in others:
            other.result()


# ---- The port and the secret ----


def test_pslite_status_finds_the_job_by_the_masters_port(ranks, installed, hosts, tmp_path):
    job = ranks.job("average", hosts=hosts[:1] * 2, port=29500, until=str(tmp_path / "seen"))
    with ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(ranks.run, job)
        while not outputs.done() and not (tmp_path / "seen.up").exists():
            time.sleep(0.02)
        try:
            status = *hosts[0].prefix, installed / "pslite", "status"
            run(*status, MASTER_ADDR="localhost", MASTER_PORT=29500, SLURM_JOB_ID=7)
            listeners = run(*hosts[0].prefix, "ss", "-Hltn", "sport = 22500")
        finally:
            (tmp_path / "seen").touch()
        assert_averaged(outputs.result())
    assert listeners.split()[3::5] == ["127.0.0.1:22500"]


def test_a_busy_port_is_passed_over(ranks, hosts):
    stranger = hosts[0].open_socket(socket.AF_INET)
    stranger.bind(("", 22500))
    stranger.listen()
    assert_averaged(ranks.run(ranks.job("average", hosts=hosts, port=29500)))


@pytest.mark.parametrize("late", [0, 3])
def test_two_jobs_whose_ports_map_to_one_do_not_mix(ranks, hosts, late):
    first = ranks.job("average", hosts=hosts[:1] * 2, port=29500, value=2)
    second = ranks.job("average", hosts=hosts[:1] * 2, port=38500, value=200)
    first[1]["arguments"]["late"], second[0]["arguments"]["late"] = late, late / 3
    outputs = ranks.run(first + second)
    assert_averaged(outputs[:2], 2.0)
    assert_averaged(outputs[2:], 200.0)


@pytest.mark.parametrize("homes", ["same", "different", "read-only", "none"])
def test_the_job_has_a_secret_without_any_set_up(ranks, installed, network, tmp_path, homes):
    hosts = network.hosts
    job = ranks.job("average", hosts=hosts, port=29500, until=str(tmp_path / "seen"))
    folders = {
        "same": [tmp_path / "a"] * 2,
        "different": [tmp_path / "a", tmp_path / "b"],
        "read-only": [tmp_path / "a", "/proc/sys"],
        "none": [tmp_path / "a", tmp_path / "absent/home"],
    }[homes]
    for name in "a", "b", "stranger":
        (tmp_path / name).mkdir()
    for rank, folder in zip(job, folders, strict=True):
        rank["environment"] |= {"HOME": str(folder), "TMPDIR": str(tmp_path)}
    stop_recording = network.record()
    with ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(ranks.run, job)
        while not outputs.done() and not (tmp_path / "seen.up").exists():
            time.sleep(0.02)
        try:
            status = *hosts[1].prefix, installed / "pslite", "status", f"{hosts[0].address}:22500"
            with pytest.raises(AssertionError, match="token"):
                run(*status, HOME=tmp_path / "stranger")
        finally:
            (tmp_path / "seen").touch()
        assert_averaged(outputs.result())
    assert (tmp_path / "a/.pslite-token").read_bytes().strip() not in stop_recording()


def test_ranks_that_were_given_different_tokens_are_told_so(ranks):
    job = ranks.job("average")
    job[1]["environment"]["PSLITE_TOKEN"] = "only rank 1 has this"
    for output in ranks.run(job, statuses=[1, 1]):
        assert "rank 1 has another token" in output and "only rank 1" not in output


# ---- Addresses ----


def assert_on_two_hosts(outputs):
    assert_averaged(outputs)
    assert "address 127." not in outputs[1]


@pytest.mark.parametrize("master", ["localhost", "0.0.0.0"])
def test_rank_0_may_know_the_master_by_a_local_name(ranks, hosts, master):
    job = ranks.job("average", hosts=hosts)
    job[0]["environment"]["MASTER_ADDR"] = master
    assert_on_two_hosts(ranks.run(job))


def test_hosts_that_meet_in_a_file_find_their_common_network(ranks, hosts, tmp_path):
    for host in hosts:  # as Docker makes on every host
        host.ip("link add name bridge0 type bridge")
        host.ip("address add 172.17.0.1/16 dev bridge0")
        host.ip("link set bridge0 up")
    job = ranks.job("average", hosts=hosts)
    assert_on_two_hosts(ranks.run(without_launcher(job, f"file://{tmp_path}/store")))


def test_the_store_may_be_on_another_host_than_the_first_rank(ranks, hosts):
    job = ranks.job("subgroups", hosts=[hosts[0], hosts[1], hosts[1], hosts[0]])
    assert ranks.run(job) == [""] * 4


def test_hosts_may_have_only_ipv6(ranks, hosts):
    for number, host in enumerate(hosts, 1):
        host.ip("address flush dev eth0")
        host.ip(f"address add fd77::{number}/64 dev eth0 nodad")
    job = ranks.job("average", hosts=hosts, environment={"MASTER_ADDR": "fd77::1"})
    job[0]["environment"]["MASTER_ADDR"] = "localhost"
    assert_on_two_hosts(ranks.run(job))


def test_hosts_may_have_only_link_local_addresses(ranks, hosts):
    """Gloo can't use those, so the group talks over a network that pslite's port doesn't pass."""
    for number, host in enumerate(hosts, 1):
        host.ip("-6 address flush dev eth0")
        host.ip(f"address add fe80::{number}/64 dev eth0 nodad")
    hosts[1].ip("rule add ipproto tcp dport 22500 prohibit")
    outputs = ranks.run(ranks.job("average", hosts=hosts, port=29500))
    assert_averaged(outputs)
    assert "address fe80::2" in outputs[1]


def test_a_port_that_is_closed_between_the_hosts_is_named_on_every_rank(ranks, hosts):
    hosts[1].ip("-6 rule add ipproto tcp dport 22500 prohibit")
    hosts[1].ip("rule add ipproto tcp dport 22500 prohibit")
    for output in ranks.run(ranks.job("average", hosts=hosts, port=29500), statuses=[1, 1]):
        assert "rank 1 can't reach port 22500" in output


# ---- Starting again ----


def test_a_loader_that_outlives_rank_0_does_not_keep_its_port(ranks, hosts, tmp_path):
    """The port is fixed, so that the second start can't just take another."""
    options = {"hosts": hosts[:1] * 2, "environment": {"DMLC_PS_ROOT_PORT": 22500}}
    try:
        killed = ranks.job("slow_loader", folder=str(tmp_path), **options)
        ranks.run(killed, statuses=[-signal.SIGKILL, 0])
        assert_averaged(ranks.run(ranks.job("average", **options)))
    finally:
        os.kill(int((tmp_path / "reading").read_text()), signal.SIGKILL)


SCRIPT = """
import os, sys, ranks, torch.distributed as dist
folder, value, late = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
if folder and attempt == "0":
    ranks.slow_loader(rank, folder)
else:
    ranks.average(rank, value, late * rank)
dist.destroy_process_group()
"""


@pytest.fixture
def torchrun(installed, hosts, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def launch(port, restarts, *arguments):
        return run(
            *(*hosts[0].prefix, installed / "python", "-m", "torch.distributed.run"),
            *("--nproc-per-node=2", f"--master-port={port}", f"--max-restarts={restarts}"),
            *(tmp_path / "train.py", *arguments),
            GLOO_SOCKET_IFNAME="lo",
            PYTHONPATH=ROOT / "tests/python",
            PSLITE_START_TIMEOUT=60,
        )

    return launch


@pytest.mark.full
def test_two_torchrun_jobs_do_not_mix(torchrun):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(torchrun, 29500, 0, "", 2, 3)
        second = threads.submit(torchrun, 38500, 0, "", 200, 0)
        assert first.result().count("average 2.0") == second.result().count("average 200.0") == 2


@pytest.mark.full
def test_torchrun_restarts_a_job_whose_loader_outlives_rank_0(torchrun, tmp_path):
    try:
        assert torchrun(29500, 1, tmp_path, 2, 0).count("average 2.0") == 2
    finally:
        os.kill(int((tmp_path / "reading").read_text()), signal.SIGKILL)
