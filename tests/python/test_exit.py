"""A program that fails is lost at once, and one that succeeds serves until the job has finished."""

import re

import pytest
from processes import job_settings

# Its handler is in Python, so the interpreter must live for as long as the node serves.
PROGRAM = """
    import multiprocessing
    from sys import exit as early_alias

    def main():
        node = pslite.start()
        if node.is_server:
            node.serve(lambda request: request.reply(np.float32([7])))
        print("ending")
        {ending}

    if __name__ == "__main__":
        if "{method}" == "plain":
            main()
        else:
            child = multiprocessing.get_context("{method}").Process(target=main)
            child.start()
            child.join()
            sys.exit(child.exitcode)
"""
WAITING_THREAD = "threading.Thread(target=node.worker(9).pull(1).wait).start()"
CAUGHT = """try: sys.exit(1)
        except SystemExit as caught: assert caught.code == 1"""
FINALLY = """try: {}
        finally:
            if node.is_worker: node.finish()"""
HANDLED = """try: {}
        except BaseException: node.finish()"""
STACKED = """import contextlib
        with contextlib.ExitStack() as stack: stack.callback(node.finish); sys.exit(1)"""


@pytest.fixture
def beside(pslite, script):
    """Runs the program, and returns it with the job's other node, which is in this process."""
    nodes = []

    def start(method, ending, role):
        settings = job_settings(2, DMLC_NUM_SERVER=2 if role == "joint" else 1)
        code = PROGRAM.format(method=method, ending=ending)
        process = script(code, **settings | {"DMLC_ROLE": role, "PSLITE_RANK": 1})
        nodes.append(pslite.start(**settings, PSLITE_RANK=0))
        process.expect("ending")
        return process, nodes[-1]

    yield start
    for node in nodes:
        node.leave()


@pytest.mark.parametrize(
    ("method", "role", "ending", "status", "reason"),
    [
        ("plain", "worker", "sys.exit(1)", 1, "SystemExit: 1"),
        ("plain", "joint", "sys.exit(1)", 1, "SystemExit: 1"),
        ("plain", "joint", "early_alias(3)", 3, "SystemExit: 3"),
        ("plain", "joint", "raise SystemExit(2)", 2, "SystemExit: 2"),
        ("plain", "joint", "exit('no data')", 1, "SystemExit: no data"),
        ("plain", "joint", f"{WAITING_THREAD}; sys.exit(4)", 4, "SystemExit: 4"),
        ("plain", "joint", f"{WAITING_THREAD}; 1 / 0", 1, "ZeroDivisionError"),
        ("plain", "joint", FINALLY.format("sys.exit(1)"), 1, "SystemExit: 1"),
        ("plain", "worker", FINALLY.format("1 / 0"), 1, "ZeroDivisionError"),
        ("plain", "joint", HANDLED.format("sys.exit(2)") + "; raise", 2, "SystemExit: 2"),
        ("plain", "joint", STACKED, 1, "SystemExit: 1"),
        ("fork", "worker", "sys.exit('no data')", 1, "SystemExit: no data|status 1"),
        ("fork", "joint", "1 / 0", 1, "ZeroDivisionError|status 1"),
        ("spawn", "joint", "sys.exit(5)", 5, "SystemExit: 5|status 5"),
        ("spawn", "worker", "1 / 0", 1, "ZeroDivisionError|status 1"),
    ],
)
def test_a_failure_leaves_at_once_with_its_reason(
    pslite, beside, method, role, ending, status, reason
):
    process, node = beside(method, ending, role)
    process.wait(30)
    process.end(status)
    with pytest.raises(pslite.Error, match=reason) as failure:
        node.finish()
    assert failure.value.status == "PEER_LOST"


@pytest.mark.parametrize(
    ("method", "ending"),
    [
        ("plain", "sys.exit()"),
        ("plain", "raise SystemExit(0)"),
        ("plain", CAUGHT),
        ("plain", FINALLY.format("sys.exit(0)")),
        ("plain", HANDLED.format("sys.exit(1)")),
        ("plain", HANDLED.format("1 / 0")),
        ("plain", "threading.Thread(target=sys.exit, args=[1]).start()"),
        ("fork", "pass"),
        ("fork", "threading.Timer(0.2, node.empty, [1]).start(); sys.exit(0)"),
        ("forkserver", "pass"),
        ("spawn", "early_alias(0)"),
    ],
)
def test_a_success_serves_until_the_job_has_finished(beside, method, ending):
    process, node = beside(method, ending, "joint")
    assert process.is_still_running(0.4)
    assert node.worker(placement="range").pull(2**64 - 1).wait().tolist() == [7]
    node.finish()
    assert process.end() == ""


@pytest.mark.parametrize("method", ["plain", "fork"])
def test_a_job_that_has_lost_a_node_does_not_exit_with_zero(beside, method):
    process, node = beside(method, "pass", "joint")
    node.leave("out of disk")
    assert re.search("at exit: .* was lost", process.end(1))


def test_a_program_that_has_caught_the_loss_keeps_its_status(beside):
    ending = "import contextlib\n        with contextlib.suppress(pslite.Error): node.barrier()"
    process, node = beside("plain", ending, "joint")
    node.leave()
    process.end(0)


def test_several_nodes_of_one_program_all_finish(pslite, script):
    settings = job_settings(3)
    process = script(
        """
        other = threading.Thread(target=pslite.start, kwargs={"PSLITE_RANK": 1})
        other.start()
        pslite.start(PSLITE_RANK=0)
        """,
        **settings,
    )
    pslite.start(PSLITE_RANK=2, **settings).finish()
    assert process.end() == ""
