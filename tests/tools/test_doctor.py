"""pslite doctor foretells what a job on this host does, and finds the odd one among its pairs."""

import json
import os
import shlex
import socket
import subprocess

import pytest
from faults.job import Job
from faults.network import Network

NO_RDMA = {"PSLITE_RDMA_DEVICE": "none"}


@pytest.fixture
def program(build):
    return build / "bin/pslite"


@pytest.fixture
def examine(pslite):
    def run(*options, **settings):
        result = pslite("doctor", "--json", *options, **settings)
        report = json.loads(result.stdout)
        assert (result.returncode, result.stderr) == (0 if report["job"]["runs"] else 1, "")
        return report

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"PSLITE_VAN": "rdma,zmq"},
        {"PSLITE_VAN": "tcp,shm", "PSLITE_THREADS": "2"},
        {"PSLITE_VAN": "tcp,zmq", "PSLITE_ENCRYPT": "1", "PSLITE_TOKEN": "a long enough secret"},
        {"DMLC_ENABLE_RDMA": "1"},
    ],
    ids=str,
)
def test_the_forecast_is_what_a_job_gets(examine, pslite, build, settings):
    report = examine("-s", 1, "-w", 2, **NO_RDMA, **settings)
    command = [build / "bin/pslite-throughput", "--json", "--seconds", 0.02, "--size", "64K"]
    job = pslite("run", "-s", 1, "-w", 2, "--", *command, **NO_RDMA, **settings)
    assert job.returncode == 0, job.stderr
    pinned = {node["role"]: node["pinned_bytes"] for node in report["nodes"]}
    first, second = map(json.loads, job.stdout.splitlines())
    assert first["van"] == second["van"] == report["job"]["van_within_host"]
    assert pinned == {"worker": first["pinned_bytes"], "server": first["servers"]["pinned_bytes"]}
    about_vans = [f["message"] for f in report["findings"] if f["message"].startswith("server: ")]
    assert bool(about_vans) == ("offering only" in job.stderr)
    assert all(
        finding.splitlines()[0].removeprefix("server: ") in job.stderr for finding in about_vans
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"PSLITE_VAN": "rdma"}, "no van in PSLITE_VAN works"),
        ({"PSLITE_VAN": "pigeon"}, '"pigeon", which is not a van'),
        ({"PSLITE_WINDOW": "wide"}, 'PSLITE_WINDOW is "wide"'),
        ({"DMLC_INTERFACE": "nowhere0"}, "nowhere0"),
    ],
    ids=str,
)
def test_it_fails_where_the_job_does_and_in_its_words(examine, pslite, program, settings, cause):
    report = examine(**NO_RDMA, **settings)
    job = pslite("run", "--grace", 0, "--", program, "doctor", **NO_RDMA, **settings)
    assert job.returncode != 0
    assert cause in report["job"]["error"]
    assert cause in job.stderr
    outcomes = {van["name"]: van["outcome"] for van in report["vans"]}
    assert [outcomes[van] for van in ("shm", "tcp", "zmq")] == ["works"] * 3


def test_a_busy_data_port_is_foretold(examine):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"PSLITE_PORT {port}" in examine(PSLITE_PORT=str(port))["job"]["error"]


def test_descriptors_are_judged_for_the_size_of_the_job(program):
    def verdict(workers):
        script = f'ulimit -n 256 && exec "$0" doctor -w {workers}'
        return subprocess.run(["sh", "-c", script, program], capture_output=True, text=True)

    small, large = verdict(2), verdict(500)
    assert (small.returncode, large.returncode) == (0, 1)
    assert "1 server and 2 workers can run: shm within this host" in small.stdout.splitlines()[-1]
    assert "CANNOT RUN: too few file descriptors" in large.stdout
    assert "ulimit -n" in large.stdout


def run_within(descriptors, *command, **settings):
    script = f'ulimit -n {descriptors} && exec "$@"'
    environment = {**os.environ, "PSLITE_VAN": "tcp", "PSLITE_START_TIMEOUT": "60", **settings}
    return subprocess.Popen(
        ["sh", "-c", script, "sh", *map(str, command)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(("descriptors", "runs"), [(60, False), (120, True)])
def test_a_scheduler_inside_a_node_counts_against_its_descriptors(
    program, build, descriptors, runs
):
    tasks = 8
    with Job("tcp") as ports:
        launch = {"WORLD_SIZE": str(tasks), "MASTER_ADDR": "127.0.0.1"}
        launch["DMLC_PS_ROOT_PORT"] = str(ports.port)
        for options, settings in (["-j", tasks], {}), (["--alone"], {"RANK": "3", **launch}):
            doctor = run_within(descriptors, program, "doctor", *options, **settings)
            verdict = doctor.communicate()[0]
            assert ("8 servers and 8 workers can run" in verdict) == runs, verdict
        job = [
            run_within(descriptors, build / "bin/first", RANK=str(task), **launch)
            for task in range(tasks if runs else 1)
        ]
        for node in job:
            output = node.communicate()[0]
            assert node.returncode == 0 if runs else "too few file descriptors" in output, output


def test_a_cpu_that_is_not_there_is_a_finding(examine):
    assert "CPU 900" in examine(PSLITE_CPUS="900")["findings"][0]["message"]


def test_no_secret_shows_and_text_stays_text(examine, pslite, tmp_path):
    secret = "correct horse battery staple"
    (tmp_path / "token").write_text(secret)
    settings = {
        "PSLITE_TOKEN_FILE": str(tmp_path / "token"),
        "PSLITE_TOKNE": secret,
        "PSLITE_JOB_ID": 'a "job" \\ ü',
        "SLURM_JOB_ID": "7",
    }
    report = examine(**settings)
    assert report["settings"] == {"PSLITE_TOKEN": "(hidden)", "PSLITE_JOB_ID": 'a "job" \\ ü'}
    assert report["host"]["place"] == "slurm"
    assert "the nearest is PSLITE_TOKEN" in report["findings"][0]["message"]
    assert secret not in json.dumps(report) + pslite("doctor", **settings).stdout


def test_json_keeps_a_setting_that_is_not_utf8(examine):
    report = examine(DMLC_INTERFACE=os.fsdecode(b"eth\xff"), **NO_RDMA)
    assert report["settings"]["DMLC_INTERFACE"] == "eth\ufffd"
    assert "eth\\xff" in report["job"]["error"]  # the library escapes its messages


def test_the_variables_of_libfabric_and_hwloc_show_as_text(examine, pslite):
    shown = {"FI_PROVIDER": "a=\n\x1b[2J", "FI_UNIVERSE_SIZE": "064", "HWLOC_XMLFILE": "/a b.xml"}
    settings = shown | {"FI_PSM2_UUID": "a job's key", "FIRST": "unrelated"}
    variables = examine(**settings)["environment"]
    assert variables.items() >= (shown | {"FI_PSM2_UUID": "(hidden)"}).items()
    text = pslite("doctor", **settings).stdout
    assert r"FI_PROVIDER=a=\n\x1b[2J" in text
    assert "HWLOC_XMLFILE=/a b.xml" in text
    assert "key" not in text
    assert "FIRST" not in text + str(variables)


def test_fabric_is_untried_where_the_job_does_not_select_it(examine):
    outcomes = {van["name"]: van["outcome"] for van in examine(PSLITE_VAN="tcp")["vans"]}
    assert outcomes["fabric"] == "untried"


def test_loopback_is_explained_only_where_the_doctor_assumed_it(pslite):
    hint = "DMLC_PS_ROOT_URI is not set"
    assert hint in pslite("doctor").stdout.split("tcp: lo; used by")[1].splitlines()[1]
    assert hint not in pslite("doctor", DMLC_PS_ROOT_URI="127.0.0.1").stdout
    assert hint not in pslite("doctor", DMLC_INTERFACE="lo").stdout


def test_a_listed_rail_that_is_down_is_passed_over(program):
    with Job("tcp") as job:
        (host,) = Network(job, 1).hosts
        host.add_other_network("10.78.1.1")
        host.ip("link set aside0 down")
        command = [*host.prefix, program, "doctor", "--json"]
        output = subprocess.check_output(
            command, env=os.environ | {"DMLC_INTERFACE": "eth0,aside0"}
        )
    rails = [rail for rail in json.loads(output)["rails"] if rail["van"] == "tcp"]
    assert [(r["interface"], r["servers"], r["workers"], r["reason"]) for r in rails] == [
        ("eth0", True, True, None),
        ("aside0", False, False, "that interface is down"),
    ]


def test_json_has_whole_numbers_in_full(program):
    command = ["prlimit", "--memlock=1234567", program, "doctor", "--json"]
    report = json.loads(subprocess.check_output(command, env=os.environ | NO_RDMA), parse_int=str)
    assert report["limits"]["memlock_hard"] == "1234567"


def test_alone_it_joins_no_job(examine):
    node = {"DMLC_ROLE": "joint", "DMLC_NUM_SERVER": "3", "DMLC_NUM_WORKER": "3", "DMLC_RANK": "2"}
    report = examine("--alone", PSLITE_EMBED_SCHEDULER="1", **node)
    assert (report["job"]["servers"], [n["role"] for n in report["nodes"]]) == (3, ["joint"])
    assert examine("-s", 1, "-w", 1, **node)["job"]["runs"]


@pytest.mark.parametrize(
    ("failing", "direct", "paths", "finding"),
    [
        ("", "auto", ("ipc", "staged"), None),
        ("", "off", ("staged", "staged"), None),
        ("", "require", ("ipc", "staged"), "GPU buffers to other hosts will fail"),
        ("cuInit", "require", (None, None), None),
        ("cuIpcGetMemHandle", "auto", ("staged", "staged"), "GPU 0 has no CUDA IPC"),
        ("cuIpcGetMemHandle", "require", None, "GPU 0 has no CUDA IPC"),
    ],
)
def test_gpu_paths_follow_the_mock_driver(examine, build, failing, direct, paths, finding):
    mock = {"LD_LIBRARY_PATH": str(build / "tests/gpu-mock"), "CUDA_MOCK_FAIL": failing}
    report = examine(PSLITE_VAN="shm,tcp", PSLITE_GPU_DIRECT=direct, **mock)
    job = report["job"]
    assert len(report["gpus"]) == (0 if failing == "cuInit" else 2)
    assert job["runs"] == (paths is not None)
    assert not paths or (job["gpu_path_within_host"], job["gpu_path_between_hosts"]) == paths
    about_gpus = [f["message"] for f in report["findings"] if "GPU" in f["message"]]
    assert finding in about_gpus[0] if finding else not about_gpus


@pytest.mark.parametrize(
    ("mocks", "platforms"),
    [
        (["hip-mock"], ["HIP", "HIP"]),
        (["hip-mock", "gpu-mock"], ["CUDA", "CUDA", "HIP", "HIP"]),
        (["old-hip-mock", "gpu-mock"], ["CUDA", "CUDA"]),
    ],
)
def test_the_gpus_of_either_vendor_are_listed(examine, build, mocks, platforms):
    folders = ":".join(str(build / "tests" / mock) for mock in mocks)
    report = examine(PSLITE_VAN="shm", LD_LIBRARY_PATH=folders)
    assert [gpu["platform"] for gpu in report["gpus"]] == platforms
    assert all(gpu["ipc"] and gpu["dmabuf"] for gpu in report["gpus"])
    assert report["gpu_driver"]["platform"] == platforms[0]
    assert report["job"]["gpu_path_within_host"] == "ipc"


@pytest.mark.parametrize("options", ["-s", "-s -1", "-w 2x", "--frob", "extra"])
def test_nonsense_is_a_usage_error(pslite, options):
    result = pslite("doctor", *options.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("pslite doctor: ")


def test_the_matrix_marks_a_worker_on_another_van(pslite, program):
    script = f"""
    [ $DMLC_ROLE$PSLITE_RANK != worker1 ] || export PSLITE_VAN=rdma,tcp
    exec {shlex.quote(str(program))} doctor
    """
    result = pslite("run", "-s", 2, "-w", 3, "--", "sh", "-c", script, **NO_RDMA)
    assert result.returncode == 0, result.stderr
    rows = result.stdout.splitlines()[1:4]
    assert [(row.count("shm"), row.count("tcp")) for row in rows] == [(2, 0), (0, 2), (2, 0)]
    assert rows[1].count("Gbps *") == 2
    assert "worker 1 at 127.0.0.1 is the odd one out: the job continues with" in result.stdout


def run_tasks(program, prefixes, settings):
    """As a launcher would. Returns the matrix."""
    tasks = [
        subprocess.Popen(
            [*prefix, program, "doctor", "--json"],
            env=os.environ | settings | {"RANK": str(rank), "WORLD_SIZE": str(len(prefixes))},
            stdout=subprocess.PIPE,
        )
        for rank, prefix in enumerate(prefixes)
    ]
    try:
        outputs = [task.communicate(timeout=180)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert not any(task.returncode for task in tasks) and not any(outputs[1:])
    return json.loads(outputs[0])


def test_under_a_launcher_the_matrix_finds_a_throttled_host(program):
    with Job("tcp") as job:
        hosts = Network(job, 3).hosts
        hosts[2].throttle("4mbit")
        settings = {"DMLC_PS_ROOT_URI": hosts[0].address, "DMLC_PS_ROOT_PORT": str(job.port)}
        matrix = run_tasks(program, [host.prefix for host in hosts], settings | NO_RDMA)
    assert [worker["host"] for worker in matrix["workers"]] == [host.address for host in hosts]
    assert len(matrix["pairs"]) == 9
    for pair in matrix["pairs"]:
        assert pair["van"] == ("shm" if pair["worker"] == pair["server"] else "tcp")
        assert pair["latency_us"] > 0
        if pair["worker"] == 2 != pair["server"]:
            assert (pair["odd"], pair["gbps"] < 0.005) == ("bandwidth", True)
    assert matrix["workers"][2]["odd"]


def test_the_matrix_shows_the_pairs_of_a_server_that_is_no_doctor(pslite, program):
    script = f"""
    [ $DMLC_ROLE$PSLITE_RANK != server1 ] || exec {shlex.quote(str(program))} serve
    exec {shlex.quote(str(program))} doctor --json
    """
    result = pslite("run", "-s", 2, "-w", 2, "--grace", 60, "--", "sh", "-c", script)
    assert result.returncode == 1
    matrix = json.loads(result.stdout)
    assert [pair["odd"] == "failed" for pair in matrix["pairs"]] == [False, True] * 2
    assert matrix["servers"][1]["odd"]
    assert all(worker["note"].startswith("with server 1: ") for worker in matrix["workers"])
