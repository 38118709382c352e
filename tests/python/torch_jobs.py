"""Runs PyTorch jobs whose ranks are the functions in ranks.py."""

import itertools
import json
import os
import subprocess
from pathlib import Path

from output import without_waiting

from psbench.processes import free_port


class Ranks:
    def __init__(self, python, folder):
        self._logs = (str(folder / f"{number}.log") for number in itertools.count())
        self._forker = subprocess.Popen(
            [python, "-u", Path(__file__).with_name("ranks.py")],
            env={k: v for k, v in os.environ.items() if not k.startswith(("DMLC_", "PSLITE_"))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def job(self, function, size=2, *, hosts=None, port=None, environment=None, **arguments):
        """Describes each rank, with the variables that torchrun would give it."""
        places = hosts or [None] * size
        is_spread = len(set(places)) > 1
        common = {
            "WORLD_SIZE": len(places),
            "MASTER_ADDR": places[0].address if is_spread else "127.0.0.1",
            "MASTER_PORT": port or (free_port() + 20000 if hosts else free_port()),
            "GLOO_SOCKET_IFNAME": "eth0" if is_spread else "lo",
            **(environment or {}),
        }
        return [
            {
                "function": function,
                "rank": rank,
                "size": len(places),
                "method": "env://",
                "environment": {"RANK": rank, **common},
                "namespace": host and host.name,
                "log": next(self._logs),
                "arguments": dict(arguments),
            }
            for rank, host in enumerate(places)
        ]

    def run(self, job, statuses=None, patience=60):
        """Checks how the ranks end, and returns what each has printed, without PyTorch's logs."""
        print(json.dumps([patience, job]), file=self._forker.stdin, flush=True)
        found = json.loads(self._forker.stdout.readline())
        outputs = [Path(rank["log"]).read_text() for rank in job]
        assert found == (statuses or [0] * len(job)), "\n----\n".join(outputs)
        kept = (without_waiting(output).splitlines(keepends=True) for output in outputs)
        return ["".join(line for line in lines if not line.startswith("[")) for lines in kept]

    def close(self):
        self._forker.communicate()
