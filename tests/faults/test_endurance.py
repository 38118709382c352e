"""Many faults in one job, and many jobs without a fault."""

import os

from faults import chaos
from faults.cases import FULL, case
from faults.job import KIB, Job
from faults.process import assert_ok


@case(
    "During pushes, collective calls and rounds, random nodes are killed, frozen and replaced, and "
    "random links are cut",
    "No node hangs, crashes or leaks, and no sum is wrong.",
)
def test_chaos(job):
    chaos.run(job, 100 if FULL else 12, int(os.environ.get("PSLITE_TEST_SEED") or 1))


@case(
    "Healthy jobs run one after another on the same port",
    "Each job starts and finishes.",
)
def test_jobs_in_a_row(job):
    for _ in range(500 if FULL else 10):
        with Job(job.van) as one:
            one.configure(2, 2, DMLC_PS_ROOT_PORT=job.port)
            nodes = one.launch_all()
            # Each node gets all its orders at once, so that it runs at its own pace.
            for node in nodes:
                for server in range(2 if node.role == "worker" else 0):
                    node.tell("send", server, 100 * KIB, 0, 2)
                    node.tell("wait")
                node.tell("finish")
            for node in nodes:
                node.await_start()
                assert_ok(node.expect("finish"))
                waits = [event["handled"] for event in node.reported("wait")]
                assert waits == ([2, 2] if node.role == "worker" else [])
