"""Applies random faults to a job with replicas, while its workers check every count (see load.py).
No more than one copy of a shard is ever lost at a time. A seed repeats the faults, but not their
timing. To run it by hand, from tests/: python -m faults.checker --help"""

import argparse
import collections
import random
import time

from faults.job import SHORT_TIMEOUT, Job
from faults.load import PUSHES, REPLICAS, STORED, Load
from faults.process import PACE

FEWEST_SERVERS, MOST_SERVERS = 2, 5


class Checker:
    """Each fault is a method, which returns False if the job has too few or too many servers."""

    def __init__(self, load, seed):
        self.load, self.random = load, random.Random(seed)
        self.applied = []

    def _note(self, fault):
        self.applied.append(fault)

    def _victim(self):
        return self.random.choice(self.load.servers)

    def _pause_briefly(self):
        """For about as long as a move takes, so that the next fault can hit any of its steps."""
        time.sleep(self.random.uniform(0, 0.25) ** 2 * PACE)

    def _join(self):
        self._note("join")
        return self.load.join()

    def _terminate(self):
        victim = self._victim()
        self._note(f"SIGTERM {victim}")
        self.load.terminate(victim)
        return victim

    def _kill(self, victim):
        self._note(f"kill {victim}")
        self.load.kill(victim)

    def _begin_move(self):
        """Returns the server that joins or leaves, when it is about to move shards."""
        if len(self.load.servers) > FEWEST_SERVERS + 1:
            return self._terminate()
        return self._join_under_load()

    def _join_under_load(self):
        joiner = self._join()
        pid = joiner.process.pid
        self.load.await_shards(
            lambda shards: any(s["pid"] == pid for s in shards["servers"]), "it joins", pause=0.004
        )
        self.load.hurry()
        return joiner

    def join(self):
        return len(self.load.servers) < MOST_SERVERS and self._join_under_load()

    def terminate(self):
        return len(self.load.servers) > FEWEST_SERVERS and self._terminate()

    def drain(self):
        if len(self.load.servers) == FEWEST_SERVERS:
            return False
        victim = self._victim()
        self._note(f"drain {victim}")
        return self.load.drain(victim)

    def kill(self):
        """A new server comes at once if only one would be left."""
        self._kill(self._victim())
        if len(self.load.servers) < FEWEST_SERVERS:
            self._join()
        return True

    def restart_scheduler(self):
        self._note("restart scheduler")
        return self.load.restart_scheduler()

    def freeze_briefly(self):
        victim = self.random.choice([*self.load.servers, *self.load.workers, self.load.scheduler])
        self._note(f"freeze {victim}")
        self.load.hurry()
        victim.freeze()
        self._pause_briefly()
        return victim.thaw()

    def cut(self):
        worker = self.random.choice(self.load.workers)
        self._note(f"cut {worker}")
        self.load.hurry()
        return worker.ask("cut", self.load.job.port)

    def _during_move(self, fault):
        mover = self._begin_move()
        self._pause_briefly()
        fault(mover)
        self.applied[-1] += " during a move"
        return True

    def kill_during_move(self):
        return self._during_move(
            lambda mover: self._kill(self.random.choice([mover, self._victim()]))
        )

    def restart_during_move(self):
        return self._during_move(lambda _: self.restart_scheduler())

    def freeze_during_move(self):
        return self._during_move(lambda _: self.freeze_briefly())

    def cut_during_move(self):
        return self._during_move(lambda _: self.cut())

    def restart_during_recovery(self):
        self.kill()
        self._pause_briefly()
        return self.restart_scheduler()

    def freeze_until_lost(self):
        """The server wakes up in a job that has gone on without it, and must do no harm."""
        if len(self.load.servers) == FEWEST_SERVERS:
            return False
        if self.random.random() < 0.5:
            self._begin_move()
        victim = self._victim()
        self._note(f"freeze {victim} until it is lost")
        self.load.freeze_until_lost(victim)
        return True


COMMON = {
    Checker.join: 16,
    Checker.terminate: 5,
    Checker.drain: 3,
    Checker.kill: 10,
    Checker.restart_scheduler: 2,
    Checker.freeze_briefly: 3,
    Checker.kill_during_move: 10,
    Checker.restart_during_move: 4,
    Checker.freeze_during_move: 2,
    Checker.restart_during_recovery: 1,
}
# For each kind of job: its faults with their weights, its workers' streams, and its settings. A
# broken link fails a round or a table's call, so links are cut only under plain requests.
KINDS = {
    "everything": (COMMON, STORED, {}),
    "cuts": (COMMON | {Checker.cut: 8, Checker.cut_during_move: 5}, PUSHES, {"PSLITE_THREADS": 2}),
    "freezes": ({Checker.join: 1, Checker.freeze_until_lost: 1}, STORED, SHORT_TIMEOUT),
}


def run(job, kind, count, seed):
    """Returns how many faults of each sort it has applied. They are at least `count` in all."""
    faults, streams, settings = KINDS[kind]
    print(f"{count} faults of the kind {kind!r} on {job.van}, with seed {seed}", flush=True)
    load = Load(job, 3, **REPLICAS, **settings)
    checker = Checker(load, f"{seed} {kind} {job.van}")
    try:
        load.start(streams, pause_ms=60 if streams == STORED else 15, seed=seed)
        while len(checker.applied) < count:
            (fault,) = checker.random.choices(list(faults), list(faults.values()))
            began, first = time.monotonic(), len(checker.applied)
            if fault(checker):
                load.settle()
                job.forget_ended()
                print(f"{time.monotonic() - began:5.2f} s: {', '.join(checker.applied[first:])}")
        load.finish()
    except AssertionError as error:
        where = f"seed {seed}, {kind}, fault {len(checker.applied)}, after {checker.applied[-6:]}"
        raise AssertionError(f"{where}: {error}") from error
    sorts = [fault.split()[0] for fault in checker.applied]
    sorts += ["during a move" for fault in checker.applied if fault.endswith("during a move")]
    return collections.Counter(sorts)


def main():
    parser = argparse.ArgumentParser(epilog="PSLITE_TEST_BUILD names the build folder.")
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    parser.add_argument("--van", default="shm")
    parser.add_argument("--kind", choices=KINDS, default="everything")
    arguments = parser.parse_args()
    with Job(arguments.van) as job:
        print(dict(run(job, arguments.kind, arguments.faults, arguments.seed)))


if __name__ == "__main__":
    main()
