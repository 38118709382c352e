"""Random faults under checked traffic. From tests/:

    PSLITE_TEST_BUILD=../build/asan python3 -m faults.chaos --van tcp --faults 1000 --seed 1

The seed fixes the faults and their victims, though not the timing.
"""

import argparse
import collections
import random
import time

from faults.job import KIB, MIB, Job
from faults.process import (
    ALL_REDUCE,
    BROADCAST,
    PACE,
    ROUND,
    assert_fails,
    assert_ok,
    wait_until,
)

PEER_TIMEOUT = max(5, 2 * PACE)
BRIEF_FREEZE = 0.5 * PACE


def rejoin(job, victim):
    job.await_loss(victim)
    replacement = job.replace(victim)
    if replacement.role == "worker":
        replacement.ask("traffic", *job.traffic)


def retire(job, victim):
    victim.await_exit()
    job.launched.remove(victim)


def kill(job, victim, _):
    victim.kill()
    rejoin(job, victim)
    retire(job, victim)


def leave(job, victim, _):
    """Unlike a killed node, this one is checked for leaks."""
    assert_ok(victim.ask("leave"))
    rejoin(job, victim)
    retire(job, victim)


def thaw_when_replaced(job, victim):
    rejoin(job, victim)
    victim.thaw()
    assert_fails(victim.ask("finish"), "PEER_LOST")
    retire(job, victim)


def thaw_after(job, victim, frozen_at, seconds):
    """A busy machine can make the freeze so long that the others may rightly give the node up."""
    time.sleep(seconds)
    if time.monotonic() - frozen_at < 2 * BRIEF_FREEZE:
        victim.thaw()
        return True
    thaw_when_replaced(job, victim)
    return False


def freeze_briefly(job, victim, chance):
    thaw_after(job, victim, victim.freeze(), chance.uniform(0, BRIEF_FREEZE / 2))


def freeze_until_replaced(job, victim, _):
    victim.freeze()
    thaw_when_replaced(job, victim)


def cut_links(job, victim, _):
    victim.ask("cut", job.port)


def miss_deadline(job, _, chance):
    """Against a frozen server, which makes the worker reset the link on any van."""
    server, worker = chance.choice(job.servers), chance.choice(job.workers)
    frozen_at = server.freeze()
    worker.send(server, size=256 * KIB, deadline=0.01)
    lives = thaw_after(job, server, frozen_at, BRIEF_FREEZE)
    assert worker.ask("wait")["status"] in ("OK", "TIMED_OUT", *([] if lives else ["PEER_LOST"]))


WEIGHTS = {
    kill: 5,
    leave: 2,
    freeze_briefly: 3,
    freeze_until_replaced: 1,
    cut_links: 6,
    miss_deadline: 1,
}


def strike_during_a_call(job, fault, victim, chance):
    """Some workers make a call of their group before the fault, and the others after it. The node
    checks any result; here the call must end, and the next ones must succeed."""
    call = chance.choice((ALL_REDUCE, BROADCAST, ROUND)), chance.choice((2, 30_000, 600_000))
    before = list(job.workers)
    early = chance.sample(before, chance.randint(1, len(before)))
    for worker in early:
        worker.begin(*call)
    fault(job, victim, chance)
    survivors = [worker for worker in before if worker in job.workers]
    for worker in survivors:
        if worker not in early:
            worker.begin(*call)
    for worker in survivors:
        assert worker.ask("end")["status"] in ("OK", "PEER_LOST", "LINK_BROKEN", "REJECTED")
    job.await_traffic()
    if survivors != before:
        job.meet_workers()
        job.open_groups()
    job.assert_groups_work()


def run(job, faults, seed, report=lambda line: None):
    """Returns how many of each fault there were."""
    chance = random.Random(seed)
    weights = {f: w for f, w in WEIGHTS.items() if f is not cut_links or job.van != "rdma"}
    job.start(2, 2, PSLITE_PEER_TIMEOUT=PEER_TIMEOUT, PSLITE_THREADS=1 + seed % 2)
    job.start_traffic(largest=2 * MIB, pause_ms=2)
    job.open_groups()
    usual = {node.role: len(node.descriptors()) for node in job.nodes()}
    done = collections.Counter()
    for number in range(1, faults + 1):
        (fault,) = chance.choices(list(weights), list(weights.values()))
        victim = chance.choice(job.servers + job.workers)
        report(f"{number}: {fault.__name__}, {victim}")
        strike_during_a_call(job, fault, victim, chance)
        for node in job.nodes():
            node.assert_sound()
        done[fault.__name__] += 1
    wait_until(
        lambda: all(len(node.descriptors()) <= usual[node.role] + 4 for node in job.nodes()),
        "every node has about as many descriptors as at the start",
    )
    job.assert_van(job.van)
    job.finish()
    return done


def main():
    parser = argparse.ArgumentParser(description="Random faults under checked traffic.")
    parser.add_argument("--van", default="tcp")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with Job(arguments.van) as job:
        done = run(job, arguments.faults, arguments.seed, lambda line: print(line, flush=True))
    print(f"{arguments.faults} faults with no hang, crash, leak or wrong sum: {dict(done)}")


if __name__ == "__main__":
    main()
