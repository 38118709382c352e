"""`pslite` and `pslite run`, mostly with shell scripts for nodes."""

import contextlib
import errno
import os
import pty
import re
import select
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from output import without_waiting

PATIENCE = 60

# Each node prints the ids of three processes: itself, a child, and an orphan in another session.
FAMILY = """
trap '' TERM HUP
sleep 600 & child=$!
orphan=$(setsid sh -c 'sleep 600 >/dev/null 2>&1 & echo $!')
echo $$ $child $orphan
"""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def state(pid):
    """The letter that ps shows, or None once the process is dead."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        return None if letter in "ZX" else letter
    return None


def living(pids):
    return [pid for pid in pids if state(pid)]


def default_signals():
    """A shell starts its background jobs with SIGINT ignored."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def start(build):
    """Starts a job of one server and one worker that run a script."""
    with contextlib.ExitStack() as stack:

        def start_job(script, *options, stdout=subprocess.PIPE):
            job = subprocess.Popen(
                [build / "bin/pslite", "run", *options, "--", "sh", "-c", script],
                stdout=stdout,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
                preexec_fn=default_signals,
            )
            stack.enter_context(job)
            stack.callback(job.kill)
            return job

        yield start_job


def words_from_both_nodes(job):
    words = []
    for _ in range(2):
        assert select.select([job.stdout], [], [], PATIENCE)[0]
        words += job.stdout.readline().decode().split()
    return words


def test_version_names_pslite_and_its_libraries(pslite):
    result = pslite("--version")
    assert result.returncode == 0
    assert re.match(r"pslite \d+\.\d+\.\d+\n", result.stdout)
    assert re.search(r"(zeromq|zmq)\D*4\.\d+", result.stdout, re.IGNORECASE)


@pytest.mark.parametrize(
    ("arguments", "text"), [(["--help"], "run "), (["help", "run"], "--servers")]
)
def test_help_goes_to_stdout(pslite, arguments, text):
    result = pslite(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    assert text in result.stdout


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "usage"),
        (["walk"], '"walk"'),
        (["run"], "no COMMAND"),
        (["run", "-s", "two", "true"], '"two"'),
        (["run", "-w", "-1", "true"], '"-1"'),
        (["run", "-w", "0", "true"], "at least one"),
        (["run", "--grace", "nan", "true"], '"nan"'),
        (["run", "--colour", "true"], "--colour"),
    ],
)
def test_a_mistake_is_named(pslite, arguments, text):
    result = pslite(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert text in result.stderr


def test_a_missing_program_is_named_once(pslite):
    result = pslite("run", "-w", 8, "--", "no-such-program")
    assert result.returncode == 127
    assert result.stderr.count("no-such-program") == 1


def test_nodes_get_their_roles_ranks_and_counts(pslite):
    script = "echo $DMLC_ROLE $PSLITE_RANK $DMLC_NUM_SERVER $DMLC_NUM_WORKER $DMLC_RANK"
    result = pslite("run", "-j", 1, "-s", 1, "-w", 2, "sh", "-c", script, DMLC_RANK="7")
    assert (result.returncode, without_waiting(result.stderr)) == (0, "")
    expected = ["joint 0 2 3", "server 1 2 3", "worker 1 2 3", "worker 2 2 3"]
    assert sorted(result.stdout.splitlines()) == expected


def test_every_job_has_its_own_token_and_id(pslite):
    script = "echo $PSLITE_TOKEN; echo $PSLITE_JOB_ID"
    jobs = [
        set(pslite("run", "sh", "-c", script, PSLITE_TOKEN="old").stdout.split()) for _ in range(2)
    ]
    assert [sorted(map(len, job)) for job in jobs] == [[16, 64], [16, 64]]
    assert not jobs[0] & jobs[1]


def test_the_scheduler_listens_on_the_port_that_the_nodes_are_told(start):
    job = start("echo $DMLC_PS_ROOT_URI $DMLC_PS_ROOT_PORT; sleep 600")
    host, port = words_from_both_nodes(job)[:2]
    assert host == "127.0.0.1"

    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    wait_for(accepts)


def test_only_stderr_is_labelled_in_a_pipe(pslite):
    result = pslite("run", "sh", "-c", "echo out; printf unfinished >&2")
    assert result.stdout == "out\nout\n"
    lines = without_waiting(result.stderr).splitlines()
    assert sorted(lines) == ["[server 0] unfinished", "[worker 0] unfinished"]


def test_stdout_is_labelled_on_a_terminal_and_is_one_for_the_nodes(start):
    screen, terminal = pty.openpty()
    job = start("test -t 1 && echo terminal", stdout=terminal)
    os.close(terminal)
    assert job.wait(PATIENCE) == 0
    shown = b""
    with pytest.raises(OSError) as end:
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert end.value.errno == errno.EIO
    assert sorted(shown.split(b"\r\n")) == [b"", b"[server 0] terminal", b"[worker 0] terminal"]


def test_long_lines_of_many_nodes_are_never_mixed(pslite):
    script = "for i in 1 2 3; do head -c 300000 /dev/zero | tr '\\0' $PSLITE_RANK; echo; done"
    result = pslite("run", "-j", 4, "sh", "-c", script)
    expected = [str(rank) * 300000 for rank in range(4) for _ in range(3)]
    assert sorted(result.stdout.splitlines()) == expected


def test_hundreds_of_nodes_start_under_a_low_soft_file_limit(build):
    command = 'ulimit -Sn 256; exec "$0" run -s 16 -w 300 sh -c "ulimit -Sn"'
    output = subprocess.check_output(["sh", "-c", command, build / "bin/pslite"], timeout=180)
    assert output.split() == [b"256"] * 316


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [("exit 7", 7, "exited with status 7"), ("kill -KILL $$", 137, "was killed by signal 9")],
)
def test_a_failed_node_gives_the_exit_status(pslite, ending, status, text):
    script = f"if [ $DMLC_ROLE = worker ]; then {ending}; fi; sleep 600"
    result = pslite("run", "--grace", 0, "sh", "-c", script)
    assert result.returncode == status
    assert f"worker 0 {text}" in result.stderr


def test_the_others_can_report_after_a_failure(start, tmp_path):
    gate = tmp_path / "gate"
    script = f"[ $DMLC_ROLE = worker ] && exit 3; until [ -e {gate} ]; do sleep 0.1; done; echo why"
    job = start(script + "; exit 1", "--grace", "600")
    while b"worker 0 exited" not in (line := job.stderr.readline()):
        assert line
    gate.touch()
    assert job.communicate(timeout=PATIENCE)[0] == b"why\n"
    assert job.returncode == 3


def test_a_failed_scheduler_fails_the_job(pslite):
    result = pslite("run", "--grace", 0, "sleep", 600, PSLITE_PEER_TIMEOUT="soon")
    assert result.returncode == 1
    assert re.search(r"\[scheduler\] .*PSLITE_PEER_TIMEOUT", result.stderr)


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 5", 5), ("wait", 5)])
def test_no_process_outlives_the_job(start, tmp_path, ending, status):
    gate = tmp_path / "gate"
    script = f"until [ -e {gate} ]; do sleep 0.1; done; [ $DMLC_ROLE = worker ] && exit {status}"
    job = start(f"{FAMILY}{script}; {ending}", "--grace", "0")
    pids = words_from_both_nodes(job)
    assert len(living(pids)) == 6
    gate.touch()
    assert job.wait(PATIENCE) == status
    assert not living(pids)


@pytest.mark.parametrize("victim", ["command", "its process group", "supervisor"])
def test_no_process_outlives_a_killed_launcher(start, victim):
    job = start(FAMILY + "echo $PPID >&2; wait")
    pids = words_from_both_nodes(job)
    supervisor = int(job.stderr.readline().split()[-1])
    assert len(living(pids)) == 6
    target = {"command": job.pid, "its process group": -job.pid, "supervisor": supervisor}[victim]
    os.kill(target, signal.SIGKILL)
    assert job.wait(PATIENCE) != 0
    wait_for(lambda: not living([supervisor, *pids]))


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_a_signal_is_passed_on_and_ends_the_launcher(start, name):
    script = f"trap 'echo {name}; exit 0' {name}; echo ready; while :; do sleep 0.1; done"
    job = start(script, "--grace", "600")
    words_from_both_nodes(job)
    number = signal.Signals[f"SIG{name}"]
    os.killpg(job.pid, number)
    assert job.communicate(timeout=PATIENCE)[0].decode().split() == [name, name]
    assert job.returncode == -number


def test_a_second_ctrl_c_does_not_wait(start):
    job = start("trap 'echo no' INT; echo $$; while :; do sleep 0.1; done", "--grace", "600")
    pids = words_from_both_nodes(job)
    job.send_signal(signal.SIGINT)
    assert words_from_both_nodes(job) == ["no", "no"]
    job.send_signal(signal.SIGINT)
    assert job.wait(PATIENCE) == -signal.SIGINT
    assert not living(pids)


def test_ctrl_z_suspends_the_nodes_too(start):
    job = start("echo $$; exec sleep 600")
    pids = [job.pid, *words_from_both_nodes(job)]
    job.send_signal(signal.SIGTSTP)
    wait_for(lambda: all(state(pid) == "T" for pid in pids))
    job.send_signal(signal.SIGCONT)
    wait_for(lambda: all(state(pid) == "S" for pid in pids))


def test_the_job_ends_when_its_reader_goes(start):
    job = start("while :; do echo more; sleep 0.1; done")
    job.stdout.close()
    assert job.wait(PATIENCE) != 0
