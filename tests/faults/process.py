"""One process of the program in node/, and the events that it reports."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

INHERITED = ("PATH", "PSLITE_RDMA_SRQ", "LD_LIBRARY_PATH", "FI_PROVIDER")
BUILD = Path(os.environ.get("PSLITE_TEST_BUILD") or Path(__file__).parents[2] / "build/asan")
PROGRAM = BUILD.resolve() / "tests/bin/fault_node"

# Every time in the suite is multiplied by this.
PACE = 1 if os.environ.get("PSLITE_TEST_SLOW", "0") in ("", "0") else 5
PATIENCE = 40 * PACE

ROLES = {"scheduler": 1, "server": 2, "worker": 4}
NEVER_ANSWER = -1
# As in node/node.h.
ALL_REDUCE, BROADCAST, ROUND = range(3)


def wait_until(condition, what, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)


def assert_ok(event):
    assert event["status"] == "OK", event
    return event


def assert_fails(event, status, *words):
    """A status of None stands for any failure."""
    assert event["status"] == status if status else event["status"] != "OK", event
    for word in words:
        assert word in event["message"], event
    return event


def descriptors_of(process):
    """What each open descriptor refers to, by number."""
    found = {}
    for path in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[int(path.name)] = os.readlink(path)
    return found


class Node:
    def __init__(self, role, settings, prefix=(), command=(PROGRAM,)):
        self.role = role
        self.rank = None
        self.settings = settings
        self.events = []
        self.log = ""
        self.killed = False
        self._unread = []
        self._changed = threading.Condition()
        self._silent = False
        names = list(os.environ)  # pytest changes a variable of its own meanwhile
        kept = {k: os.environ[k] for k in names if k in INHERITED or k.endswith("SAN_OPTIONS")}
        self.inherited = kept
        self.process = subprocess.Popen(
            [*prefix, *command],
            env=kept | {name: str(value) for name, value in settings.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.proc = Path(f"/proc/{self.process.pid}")
        self._readers = [threading.Thread(target=f) for f in (self._read_events, self._read_log)]
        for reader in self._readers:
            reader.start()

    def __str__(self):
        return self.role if self.role == "scheduler" else f"{self.role} {self.rank}"

    def _read_events(self):
        for line in self.process.stdout:
            try:
                event = json.loads(line)
            except ValueError:
                event = {"event": "cut short" if self.killed else "violation", "message": line}
            with self._changed:
                self._unread.append(event)
                if event["event"] not in ("progress", "shards"):
                    self.events.append(event)
                self._changed.notify_all()
        with self._changed:
            self._silent = True
            self._changed.notify_all()

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line

    def tell(self, order, *numbers):
        with contextlib.suppress(BrokenPipeError):  # `expect` says more
            print(order, *numbers, file=self.process.stdin, flush=True)

    def expect(self, name, **fields):
        """Waits for the oldest such event that has not been returned yet."""
        wanted = (fields | {"event": name}).items()

        def find():
            return next((event for event in self._unread if wanted <= event.items()), None)

        with self._changed:
            self._changed.wait_for(lambda: find() or self._silent, PATIENCE)
            event = find()
            assert event, f"{self} {'ended' if self._silent else 'hangs'} without {dict(wanted)}"
            self._unread.remove(event)
        return event

    def ask(self, order, *numbers):
        self.tell(order, *numbers)
        return self.expect(order)

    def reported(self, name):
        return [event for event in self.events if event["event"] == name]

    def await_start(self):
        event = assert_ok(self.expect("start"))
        self.rank = event["rank"]
        return event

    def await_log(self, words):
        wait_until(lambda: words in self.log, f"{self} logs {words!r}")

    def hear(self, news, other):
        """Waits for "lost" or "replaced" about another node, and returns when it came."""
        return self.expect(news, role=ROLES[other.role], rank=other.rank)["time"]

    def peer(self, other):
        return self.ask("peer", ROLES[other.role], other.rank)

    def send(self, server, size=8, command=0, count=1, deadline=0):
        return self.ask("send", server.rank, size, command, count, int(deadline * 1000))

    def push(self, server, **arguments):
        sent = self.send(server, **arguments)
        return self.ask("wait") if sent["status"] == "OK" else sent

    def begin(self, kind, count=2):
        assert_ok(self.ask("begin", kind, count))

    def handled(self):
        return self.ask("handled")["count"]

    def await_handled(self, count):
        wait_until(lambda: self.handled() >= count, f"{self} has handled {count} requests")

    def progress(self, server):
        return self.ask("progress", server.rank)

    def await_traffic(self, server):
        """Waits for answers to requests that were issued after this call."""
        enough = self.progress(server)["answered"] + 8
        wait_until(lambda: self.progress(server)["answered"] >= enough, f"{server} answers {self}")

    def signal(self, number):
        now = time.monotonic()
        os.kill(self.process.pid, number)
        return now

    def kill(self):
        self.killed = True
        return self.signal(signal.SIGKILL)

    def freeze(self):
        when = self.signal(signal.SIGSTOP)
        wait_until(self._is_stopped, f"{self} is stopped")
        return when

    def has_exited(self):
        """It does not reap the process, whose number therefore stays its own."""
        flags = os.WEXITED | os.WNOWAIT | os.WNOHANG
        return self.process.returncode is not None or os.waitid(os.P_PID, self.process.pid, flags)

    def _is_stopped(self):
        states = (path.read_text().rsplit(")", 1)[1] for path in self.proc.glob("task/*/stat"))
        return all(state.split()[0] == "T" for state in states)

    def thaw(self):
        return self.signal(signal.SIGCONT)

    def resident_bytes(self):
        return int((self.proc / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    def descriptors(self):
        return descriptors_of(self.process.pid)

    def assert_sound(self):
        assert not self.reported("violation"), f"{self} saw a broken promise"
        assert self.killed or self.process.returncode in (None, 0), f"{self} crashed or leaked"

    def await_exit(self):
        """Has the node leave, if it still runs, and checks that it did nothing wrong."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        with self._changed:
            assert self._changed.wait_for(lambda: self._silent, PATIENCE), f"{self} doesn't exit"
        self.destroy(grace=PATIENCE)
        self.assert_sound()

    def destroy(self, grace=0):
        """Ends the process and any child. Until it is reaped, nobody else can have its number."""
        if self.process.returncode is None:
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline and not self.has_exited():
                time.sleep(0.005)
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        for reader in self._readers:
            reader.join()
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            with contextlib.suppress(BrokenPipeError):
                stream.close()

    def describe(self):
        events = "".join(f"  {json.dumps(event)}\n" for event in self.events[-12:])
        return f"--- {self}, exit {self.process.returncode}\n{events}{self.log[-6000:]}"
