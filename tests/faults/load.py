"""A job of `pslite serve` processes, under load from the workers in counting/. Those workers report
a violation if a request fails, or if a push is lost, repeated or out of order."""

import json
import signal
import subprocess

from faults.process import BUILD, PACE, PATIENCE, assert_ok, wait_until

PSLITE = BUILD.resolve() / "bin/pslite"
SCHEDULER = BUILD.resolve() / "bin/pslite-scheduler"
WORKER = BUILD.resolve() / "tests/bin/counting_worker"

# As in counting/counting.h.
PUSHES, TABLE_PUSHES, ROUNDS, TABLE_ROUNDS, ROUNDS_AND_SUMS = (1 << bit for bit in range(5))
# An all-reduce that is in flight fails when a server dies, even with replicas.
STORED = PUSHES | TABLE_PUSHES | ROUNDS | TABLE_ROUNDS
EVERYTHING = PUSHES | TABLE_PUSHES | ROUNDS_AND_SUMS | TABLE_ROUNDS

REPLICAS = {"PSLITE_REPLICAS": 2}
SERVING = 0  # PSLITE_SERVER_SERVING


class Load:
    """`servers` has the processes that should be in the job. The methods that change the job return
    at once, and `settle` waits for the result."""

    def __init__(self, job, servers, workers=2, prefix=(), **settings):
        """`prefix` goes before the command of each node that is not given its own."""
        self.job, self.prefix = job, prefix
        job.configure(servers, workers, **{"PSLITE_REJOIN_TIMEOUT": 600} | settings)
        self.servers, self.workers, self._leaving = [], [], []
        self.scheduler = None

    def start(self, streams=STORED, pause_ms=40, seed=1):
        """Starts the nodes that have not been started yet, and the load."""
        if not self.scheduler:
            self.start_scheduler()
        while len(self.servers) < self.job.settings["DMLC_NUM_SERVER"]:
            self.serve(PSLITE_RANK=len(self.servers))
        for _ in range(self.job.settings["DMLC_NUM_WORKER"]):
            self.workers.append(self.job.launch("worker", self.prefix, [WORKER]))
        has_replicas = "PSLITE_REPLICAS" in self.job.settings
        for worker in self.workers:
            worker.await_start()
            assert worker.ask("van", 0)["van"] == self.job.van
            worker.ask("count", streams, pause_ms * PACE, seed, int(has_replicas))
        self.settle()
        return self

    def start_scheduler(self):
        self.scheduler = self.job.launch("scheduler", self.prefix, [SCHEDULER])

    def serve(self, *options, prefix=None, command=(PSLITE, "serve"), **settings):
        server = self.job.launch("server", prefix or self.prefix, [*command, *options], **settings)
        self.servers.append(server)
        return server

    def hurry(self, milliseconds=15):
        """Has the workers go on without pauses, so that a fault finds requests in flight."""
        for worker in self.workers:
            worker.ask("progress", milliseconds * PACE)

    def join(self):
        return self.serve("--join")

    def expect_to_leave(self, server):
        self.servers.remove(server)
        self._leaving.append(server)

    def terminate(self, server):
        self.expect_to_leave(server)
        self.hurry()
        server.signal(signal.SIGTERM)

    def drain(self, server):
        """Returns when the server has left."""
        self.expect_to_leave(server)
        result = self.command("drain", server.rank)
        assert result.returncode == 0, result.stderr
        return result

    def kill(self, server):
        if server in self.servers:
            self.expect_to_leave(server)
        self.hurry()
        server.kill()

    def await_vacancy(self, server):
        pid = server.process.pid
        self.await_shards(lambda s: all(x["pid"] != pid for x in s["servers"]), f"{server} is out")

    def expect_to_fail(self, server):
        """For a server that the job has given up: it must exit with an error of its own."""
        wait_until(server.has_exited, f"{server} has exited")
        server.destroy()
        assert server.process.returncode == 1 and "Sanitizer" not in server.log
        server.killed = True

    def freeze_until_lost(self, server):
        self.servers.remove(server)
        server.freeze()
        self.await_vacancy(server)
        server.thaw()
        self.expect_to_fail(server)

    def restart_scheduler(self):
        old = self.scheduler
        old.kill()
        old.await_exit()
        self.start_scheduler()
        return old

    def command(self, *arguments):
        settings = {name: str(value) for name, value in self.scheduler.settings.items()}
        return subprocess.run(
            [*self.prefix, PSLITE, *map(str, arguments)],
            env=self.scheduler.inherited | settings,
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
        )

    def status(self):
        return json.loads(self.command("status", "--json").stdout)

    def assert_sound(self):
        for node in (self.scheduler, *self.servers, *self.workers):
            assert not node.reported("violation"), node.reported("violation")
            assert not node.has_exited(), f"{node} has ended"

    def await_shards(self, condition, what, pause=0.03):
        """Waits until `condition` holds for the event "shards", and returns that event."""
        latest = {}

        def holds():
            self.assert_sound()
            latest.clear()
            latest.update(self.workers[0].ask("shards"))
            return latest["status"] == "OK" and condition(latest)

        try:
            wait_until(holds, what, pause)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{latest}") from None
        return latest

    def await_move(self):
        return self.await_shards(lambda shards: shards["moves"], "shards are moving")

    def _is_settled(self, shards):
        pids = {s["pid"] for s in shards["servers"] if s["state"] == SERVING and s["shards"]}
        is_covered = not shards["unreplicated"] or len(self.servers) == 1
        return (
            len(shards["servers"]) == len(pids)
            and pids == {server.process.pid for server in self.servers}
            and is_covered
            and not shards["moves"]
        )

    def settle(self):
        """Waits until the job has exactly `servers` and all its replicas, and the load goes on."""
        while self._leaving:
            wait_until(self._has_next_left, f"{self._leaving[0]} has exited", pause=0.005)
            self._leaving.pop(0).await_exit()
        shards = self.await_shards(self._is_settled, "the shards have settled")
        ranks = {server["pid"]: server["rank"] for server in shards["servers"]}
        for server in self.servers:
            server.rank = ranks[server.process.pid]
        self.await_progress()
        return shards

    def _has_next_left(self):
        self.assert_sound()
        return self._leaving[0].has_exited()

    def _steps(self):
        self.assert_sound()
        events = [worker.ask("progress") for worker in self.workers]
        return {
            (rank, name): count
            for rank, event in enumerate(events)
            for name, count in event.items()
            if name not in ("time", "event")
        }

    def await_progress(self):
        """Waits until each stream of each worker has taken a step that began after this call."""
        enough = {stream: count + 2 for stream, count in self._steps().items()}

        def behind():
            return [stream for stream, count in self._steps().items() if count < enough[stream]]

        try:
            wait_until(lambda: not behind(), "the load goes on", pause=0.01)
        except AssertionError as error:
            raise AssertionError(f"{error}: {behind()} are stuck") from None

    def abandon(self):
        """Ends a job whose requests were meant to fail."""
        for node in self.job.launched:
            node.killed = True
            node.destroy()
        for worker in self.workers:
            worker.events.clear()

    def finish(self):
        self.settle()
        for worker in self.workers:
            worker.tell("finish")
        for worker in self.workers:
            assert_ok(worker.expect("finish"))
