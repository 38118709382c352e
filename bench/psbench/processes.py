"""Runs the measured programs, and leaves none of them behind."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .model import MeasurementError

PATIENCE = 120.0  # seconds that a run may take beyond its timed part
LOOPBACK = "127.0.0.1"
LISTENING = "0A"  # the state's number in /proc/net/tcp


@dataclass
class Process:
    name: str
    child: subprocess.Popen[bytes]
    output: IO[bytes]
    errors: IO[bytes]

    def text(self, stream: IO[bytes]) -> str:
        size = os.fstat(stream.fileno()).st_size
        return os.pread(stream.fileno(), size, 0).decode(errors="replace")

    def failure(self, what: str) -> MeasurementError:
        said = (self.text(self.errors) or self.text(self.output)).strip()
        return MeasurementError(f"{self.name} {what}: {said[-1500:] or 'it printed nothing'}")

    def finish(self, seconds: float) -> str:
        """Waits for a successful end, and returns stdout."""
        try:
            status = self.child.wait(seconds + PATIENCE)
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not end in {seconds + PATIENCE:.0f} s") from None
        if status != 0:
            raise self.failure(f"ended with status {status}")
        return self.text(self.output)

    def await_listening(self, port: int) -> None:
        """Looks rather than connects: these servers take the first connection for their client."""
        deadline = time.monotonic() + PATIENCE
        while not is_listening(port):
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"did not listen on port {port}")
            time.sleep(0.02)


def is_listening(port: int) -> bool:
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    return any(row[1].endswith(f":{port:04X}") and row[3] == LISTENING for row in rows)


def free_port() -> int:
    """Below the ports that the kernel hands out, so that no connection takes it meanwhile."""
    while True:
        port = random.randrange(10000, 20000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port


@contextlib.contextmanager
def started(command: Sequence[str], settings: Mapping[str, str] | None = None) -> Iterator[Process]:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            child = subprocess.Popen(
                command,
                env={**os.environ, **(settings or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            raise MeasurementError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            yield Process(Path(command[0]).name, child, output, errors)
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()


def run(command: Sequence[str], seconds: float, settings: Mapping[str, str] | None = None) -> str:
    with started(command, settings) as process:
        return process.finish(seconds)


def run_pair(
    command: Sequence[str], seconds: float, settings: Mapping[str, str] | None = None
) -> str:
    """Runs a tool as its own server and client, as perftest and ucx_perftest are run."""
    port = free_port()
    server_command = [*command, "-p", str(port)]
    with started(server_command, settings) as server:
        server.await_listening(port)
        return run([*server_command, LOOPBACK], seconds, settings)
