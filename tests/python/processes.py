"""Jobs on loopback, and scripts that take part in them."""

import contextlib
import os
import signal
import subprocess
import tempfile
import textwrap
import threading
from pathlib import Path

from output import without_waiting

from psbench.processes import free_port

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 180


def job_settings(count, **settings):
    """Of `count` joint nodes, with the scheduler inside the first."""
    return {
        "DMLC_ROLE": "joint",
        "DMLC_NUM_SERVER": count,
        "DMLC_NUM_WORKER": count,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": free_port(),
        "PSLITE_EMBED_SCHEDULER": 1,
        "PSLITE_START_TIMEOUT": PATIENCE,
        **settings,
    }


def run(*command, cwd=None, **settings):
    """Returns the output of a command that must succeed."""
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in settings.items()}},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Script(subprocess.Popen):
    def __init__(self, python, code, folder, settings):
        # A shell's background job inherits SIGINT as ignored.
        prelude = (
            "import os, signal, sys, threading, time, numpy as np, pslite\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        with tempfile.NamedTemporaryFile("w", suffix=".py", dir=folder, delete=False) as file:
            file.write(prelude + textwrap.dedent(code))
        super().__init__(
            [python, "-u", "-X", "dev", file.name],
            cwd=folder,
            env={**os.environ, **{name: str(value) for name, value in settings.items()}},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def kill(self):
        """With its children, which would keep its output open."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def expect(self, text):
        """Reads up to the line that has `text`, and returns that line."""
        watchdog = threading.Timer(PATIENCE, self.kill)
        watchdog.start()
        try:
            seen = []
            for line in self.stdout:
                if text in line:
                    return line
                seen.append(line)
        finally:
            watchdog.cancel()
        raise AssertionError(f"no {text!r} in:\n{''.join(seen)}")

    def is_still_running(self, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is None

    def end(self, status=0):
        """Closes its input, checks how it ends, and returns the rest of its output."""
        watchdog = threading.Timer(PATIENCE, self.kill)
        watchdog.start()
        self.stdin.close()
        self.stdin = None
        output = self.stdout.read()
        self.wait()
        watchdog.cancel()
        assert self.returncode == status, output
        return without_waiting(output)
