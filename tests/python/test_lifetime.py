"""Ctrl-C, the interpreter's end, and fork."""

import signal
import socket
import time
from pathlib import Path

import pytest
from processes import PATIENCE, job_settings

# It takes part until its input ends, and then says how the job has fared.
BYSTANDER = """
    node = pslite.start()
    sys.stdin.read()
    try:
        node.finish()
    except pslite.Error as error:
        print(error.status, error)
"""


@pytest.fixture
def pair(script):
    """Runs code as the second of two joint nodes, beside a bystander."""

    def start(code):
        settings = job_settings(2)
        return script(code, PSLITE_RANK=1, **settings), script(BYSTANDER, PSLITE_RANK=0, **settings)

    return start


def interrupt(process, number=signal.SIGINT):
    process.expect("blocking")
    time.sleep(0.2)
    while Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] in "RD":
        time.sleep(0.01)
    process.send_signal(number)


def test_ctrl_c_ends_a_start_and_frees_its_port(script):
    settings = job_settings(2, PSLITE_RANK=0, PSLITE_START_TIMEOUT="1h")
    process = script(
        """
        try:
            print("blocking")
            pslite.start()
        except KeyboardInterrupt:
            print("interrupted")
        with pslite.start(DMLC_NUM_SERVER=1, DMLC_NUM_WORKER=1):
            print("started")
        """,
        **settings,
    )
    interrupt(process)
    output = process.end()
    assert "interrupted" in output and "started" in output


def test_ctrl_c_ends_a_start_whose_scheduler_is_silent(script):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = job_settings(2, PSLITE_RANK=1, DMLC_PS_ROOT_PORT=silent.getsockname()[1])
        process = script("print('blocking'); pslite.start(PSLITE_START_TIMEOUT='1h')", **settings)
        interrupt(process)
        assert "KeyboardInterrupt" in process.end(-signal.SIGINT)


@pytest.mark.parametrize("wait", ["ticket.wait()", "worker.wait_all()"])
def test_ctrl_c_ends_a_wait_and_the_request_goes_on(script, wait):
    process = script(
        f"""
        with pslite.start() as node:
            worker = node.worker()
            ticket = worker.pull(1)
            try:
                print("blocking")
                {wait}
            except KeyboardInterrupt:
                node.serve(lambda request: request.reply(np.float32([7])))
                print("pulled", ticket.wait())
        """,
        **job_settings(1, PSLITE_RANK=0),
    )
    interrupt(process)
    assert "pulled [7.]" in process.end()


def test_ctrl_c_reaches_a_push_that_is_held_back(script):
    process = script(
        """
        node = pslite.start()
        worker, nothing = node.worker(), np.zeros(0, "f")
        for _ in range(65537):
            worker.push(1, nothing)
        try:
            print("blocking")
            worker.push(1, nothing)
            print("not held back")
        except KeyboardInterrupt:
            print("interrupted")
        node.leave()
        """,
        **job_settings(1, PSLITE_RANK=0),
    )
    interrupt(process)
    output = process.end()
    assert "interrupted" in output and "not held back" not in output


@pytest.mark.parametrize(
    "call",
    [
        "node.barrier()",
        "node.finish()",
        "node.worker().push(range(9), np.zeros(9, 'f')); node.finish()",
        "node.worker().push(range(9), np.zeros(9, 'f'), callback=id); node.finish()",
    ],
)
def test_ctrl_c_in_a_barrier_or_a_finish_leaves_the_job(pair, call):
    process, bystander = pair(
        f"""
        node = pslite.start()
        try:
            print("blocking")
            {call}
        except KeyboardInterrupt:
            print("interrupted")
        sys.stdin.read()
        """
    )
    interrupt(process)
    process.expect("interrupted")
    assert "PEER_LOST" in bystander.end()
    process.end()


def test_ctrl_c_ends_the_finish_at_exit(pair):
    process, bystander = pair("node = pslite.start(); print('blocking')")
    interrupt(process)
    process.wait(PATIENCE)
    assert "PEER_LOST" in bystander.end()


def test_a_signal_handler_may_leave_from_inside_a_barrier(pair):
    process, bystander = pair(
        """
        node = pslite.start()
        signal.signal(signal.SIGTERM, lambda *_: node.leave())
        try:
            print("blocking")
            node.barrier()
        except pslite.Error:
            print("has left")
        """
    )
    interrupt(process, signal.SIGTERM)
    assert "has left" in process.end()
    assert "PEER_LOST" in bystander.end()


def test_a_signal_that_raises_nothing_disturbs_nothing(pair):
    process, bystander = pair(
        """
        node = pslite.start()
        signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
        print("blocking")
        node.finish()
        """
    )
    interrupt(process, signal.SIGUSR1)
    process.expect("heard")
    assert bystander.end() == "" and process.end() == ""


def test_a_finish_that_times_out_leaves(pair):
    process, bystander = pair("pslite.start().finish(timeout=0.1)")
    assert "did not finish in time" in process.end(1)
    assert "PEER_LOST" in bystander.end()


def test_a_script_that_just_ends_serves_until_the_job_does(script):
    settings = job_settings(2)
    code = """
        node = pslite.start()
        node.serve(lambda request: request.reply(request.keys.astype("f")))
    """
    server = script(code, PSLITE_RANK=0, **settings)
    pull = "    time.sleep(0.5); print(node.worker().pull(range(100)).wait().sum())"
    assert script(code + pull, PSLITE_RANK=1, **settings).end() == "4950.0\n"
    assert server.end() == ""


@pytest.mark.parametrize("code", ["node = pslite.start(); 1 / 0", "with pslite.start(): 1 / 0"])
def test_an_uncaught_exception_is_told_to_the_others(pair, code):
    process, bystander = pair(code)
    process.end(1)
    assert "ZeroDivisionError: division by zero" in bystander.end()


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("1 / 0", 1), ("sys.exit(3)", 3)])
def test_the_interpreter_ends_amid_handlers_callbacks_and_daemon_threads(script, ending, status):
    output = script(
        f"""
        node = pslite.start()
        kept = []
        node.serve(lambda request: (kept.append(request.values), request.reply(request.values)))
        worker, is_busy = node.worker(), threading.Event()

        def work():
            try:
                while True:
                    worker.push_pull(1, node.empty(1000)).wait()
                    is_busy.set()
            except pslite.Error:
                pass

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        is_busy.wait()
        for key in range(50):
            worker.push_pull(key, np.ones(1000, "f"), callback=lambda _: time.sleep(0.001))
        {ending}
        """,
        **job_settings(1, PSLITE_RANK=0),
    ).end(status)
    assert output.count("Traceback") == (status == 1), output


def test_a_forked_child_is_refused_and_leaves_the_parents_node_alone(script):
    output = script(
        """
        import queue
        with pslite.start() as node:
            requests = queue.Queue()
            node.serve(requests.put)
            worker, pooled = node.worker(), node.empty(4)
            pooled[:] = 2
            ticket = worker.push_pull(1, pooled, callback=id)
            request = requests.get()
            if os.fork() == 0:
                calls = ticket.wait, worker.wait_all, node.barrier, node.finish, node.leave
                for call in *calls, lambda: worker.pull(1), lambda: request.reply(pooled):
                    try:
                        call()
                    except pslite.Error as error:
                        print(error.status)
                del request, pooled
                sys.exit()
            assert os.wait()[1] == 0
            request.reply(request.values + pooled)
            print(ticket.wait())
        """,
        **job_settings(1, PSLITE_RANK=0),
    ).end()
    assert output.count("FORKED") == 7 and output.endswith("[4. 4. 4. 4.]\n"), output
